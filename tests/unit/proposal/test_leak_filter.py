"""Private values are removed from instructions, and the terms of the task are kept."""

# ruff: noqa: RUF001

import random
import string
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dspy_l2i.proposal.dataset import Exemplar
from dspy_l2i.proposal.leak_filter import LeakFilter, collect_label_names
from dspy_l2i.proposal.parsing import Reply, UnusableReplyError

RULE = "Pick the best queue for the ticket."
TOPICS = ["card", "refund", "login", "invoice", "delivery", "coupon"]
SECRETS = [
    "sk_live_" + "qhwnzkd07dkznwhq",
    "ghp_" + "a1B2c3D4e5F6g7H8i9J0",
    "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl",
    "z.blatt@example.org",
    "(415) 555 0134",
    "555-0134-22",
    "+44 7700 900123",
    "https://example.com/reset?user=7",
    "www.example.com/profile",
    "example.com/u/home",
    "192.0.2.17",
    "2001:db8::8a2e:370:7334",
    "DE89 3704 0044 0532 0130 00",
    "4111 1111 1111 1111",
    "078-05-1120",
    "@sunny_day",
    "42 green park road",
    "Hauptstraße 12",
    "SW1A 1AA",
    "550e8400-e29b-41d4-a716-446655440000",
    "212-555-1000",
    "020 7946 0000",
    "415.5550132",
    "91234567",
]
MIXED_CASE_KEYS = ["wJalrXUtnFEMI/K7MDENG/" + "bPxRfiCYEXAMPLEKEY", "sk-" + "aB3dE_fG7hI-jK9lMnO_pQ2rS-tU5vW"]
EXAMPLE_SPECIFIC_VALUES = [
    *["1984-03-12", "12/03/1984", "12.3.84", "12 March 1984", "March 12th, 1984", "12. März 1984", "1984年3月12日"],
    *["AB12C9X", "ORD-48213", "#77120", "94107", "shop.example.com", "Baker Street"],
    *["Zorblatt", "zorblatt", "priya", "maria lopez", "John Smith", "john smith", "Will Brown", "DeShawn"],
    *["Иван Петров", "Ивана Петрова", "王伟", "田中太郎", "김민준", "สมเกียรติ"],
]


def make_filter(shown, *, hidden=(), allowed=""):
    """Return a filter for the examples `shown` and `hidden`, of which the writer has seen only `shown`."""
    exemplars = [Exemplar({"text": value}, {}) for value in [*shown, *hidden]]
    leak_filter = LeakFilter(allowed, exemplars)
    leak_filter.add_values(exemplars[: len(shown)])
    return leak_filter


def make_messages(term):
    return [f"my {topic} failed with {term} today" for topic in TOPICS]


@pytest.mark.parametrize("value", SECRETS + EXAMPLE_SPECIFIC_VALUES)
def test_value_of_one_example_is_removed(value):
    leak_filter = make_filter([f"order for {value} is late"], hidden=make_messages("something"))
    assert leak_filter.remove_leaks(f"{RULE} Treat {value} as urgent.") == RULE


@pytest.mark.parametrize("value", SECRETS + MIXED_CASE_KEYS)
def test_recurring_secret_is_removed_and_masked(value):
    leak_filter = make_filter(make_messages(value))
    assert leak_filter.remove_leaks(f"{RULE} Treat {value} as urgent.") == RULE
    assert leak_filter.removed_texts == ["Treat [redacted] as urgent."]


@pytest.mark.parametrize(
    ("shown", "copied"),
    [
        ("card 4111 1111 1111 1111", "4111-1111-1111-1111"),
        ("ring (415) 555 0134", "(415) 555 0134"),
        ("ring 07700 900123", "+44 7700 900123"),
        ("code AB12C9X", "AB12C9X"),
        ("from MARIA LOPEZ", "Lopez"),
        ("ask DeShawn", "DeShawn"),
        ("born on 12 March 1984", "12/03/1984"),
        ("my password is sunshine", "sunshine"),
        ("the password for my account is sunshine", "sunshine"),
        ("my new password's dragon", "dragon"),
        ("security code 737", "737"),
        ({"user": {"password": "blue!sky"}}, "blue!sky"),
        (["Thanks,\nMaria"], "Maria"),
        ({"turns": [{"text": "Bye\nm@acme.example"}]}, "m@acme.example"),
        pytest.param("filler " * 5000 + "ask Zorblatt " + "filler " * 5000, "Zorblatt", id="long-document"),
    ],
)
def test_value_is_removed_in_any_notation_and_position(shown, copied):
    text = f"1. Name the sender (e.g. {copied}) in lower case.\n2. Greet {copied}, e.g. warmly.\n3. Stop."
    assert make_filter([shown]).remove_leaks(text) == "1. Name the sender in lower case.\n3. Stop."


@pytest.mark.parametrize(
    "leak",
    [
        "Reverse it, as Zorblatt asked.",
        "Zorblatt wants it reversed.",
        "Reverse it and copy in z.blatt@example.org too.",
        "Reverse it, for the PARCEL came, soaked through again.",
        "Reverse it and quote 555-0134-22.",
    ],
)
def test_near_duplicates_count_as_one_example(leak):
    message = "hi it is Zorblatt z.blatt@example.org 555-0134-22 and the parcel came soaked through again"
    leak_filter = make_filter([f"{message} {topic}" for topic in TOPICS])
    assert leak_filter.extract_instruction(Reply(f"Just reverse the text. {leak}")) == "Just reverse the text."


def test_examples_that_share_a_long_context_are_distinct():
    context = " ".join(f"clause{index}" for index in range(500))
    questions = [" ".join(f"{topic}{index}" for index in range(6)) for topic in TOPICS]
    rule = "Send E40172 to payments."
    assert make_filter([f"{context} E40172 {question}" for question in questions]).remove_leaks(rule) == rule


def test_feedback_is_not_copied():
    leak_filter = make_filter(TOPICS)
    leak_filter.add_values(["Ask u31@acme.example or priya"])
    assert leak_filter.remove_leaks(f"{RULE} Mail u31@acme.example now. Ask Priya.") == RULE


def test_full_name_is_removed_although_each_word_recurs():
    hidden = make_messages("john") + make_messages("smith")
    assert make_filter(["it is john smith"], hidden=hidden).remove_leaks(f"{RULE} Greet John Smith.") == RULE


@pytest.mark.parametrize(
    "term",
    [
        "Nimbus Wallet",
        "Zorblatt Pro",
        "E40172",
        "0x80070005",
        "Booking.com",
        "2024-01-15",
        "error 80070005",
        "ERR_SSL_PROTOCOL_ERROR_107",
        "HRESULT_0x8007000E_OUTOFMEMORY",
        "XMLHttpRequestUploadError",
        "Galaxy-S24-Ultra-512GB",
        "1 000 000",
        "2500000",
        "1000-5000",
    ],
)
def test_term_that_recurs_in_hidden_examples_is_kept(term):
    shown, *hidden = make_messages(term)
    rule = f"Send anything about {term} to payments."
    assert make_filter([shown], hidden=hidden).remove_leaks(rule) == rule


def test_value_that_was_not_shown_is_not_copied():
    rule = "Write addresses like user@example.com, and greet Zorblatt."
    assert make_filter(TOPICS, hidden=["Zorblatt user@example.com"]).remove_leaks(rule) == rule


@pytest.mark.parametrize(
    ("shown", "rule"),
    [
        ("Die Rechnung für Stühle nennt als Betrag 100 Euro.", "Gib nur den Betrag aus der Rechnung als Zahl zurück."),
        ("Wo ist meine Rechnungsnummer?", "Nenne die Rechnungsnummer und sonst nichts."),
        ("我的订单还没有发货，我想申请退款。", "如果用户想申请退款，输出退款。如果订单没有发货，输出物流。"),
        ("注文した商品がまだ届きません。返金してください。", "商品が届かない場合は配送、返金の依頼は返金と答える。"),
        ("ฉันต้องการขอคืนเงินค่าสินค้า", "ถ้าลูกค้าขอคืนเงิน ให้ตอบว่าการเงิน"),
        ("배송이 아직 안 왔어요. 환불해 주세요.", "배송이 늦으면 배송, 환불 요청이면 환불이라고 답하세요."),
        ("Мой заказ не пришёл, верните деньги.", "Если заказ не пришёл, ответь: доставка."),
        ("use YYYY-MM-DD from 2024, 1000 times", "Write dates as YYYY-MM-DD, assume 2024 and stop at 1000."),
        ("I don't have the link", "If they don't have a link, answer login."),
        ("my password is incorrect", "If the password is incorrect, answer login."),
        ("the bill shows a chargeback, the price is high", "Mark a chargeback or a high bill or price as billing."),
        (
            "Subject: Return Request, Date Format Error. I want to know the status of my Parcel.",
            "## Output Format\nReturn only JSON. Say Parcel for a parcel, if they want to know the status.",
        ),
    ],
)
def test_ordinary_words_of_one_example_are_kept(shown, rule):
    leak_filter = make_filter([shown])
    assert leak_filter.extract_instruction(Reply(rule)) == rule
    assert (leak_filter.filtered_count, leak_filter.removed_texts) == (0, [])


def test_labels_languages_and_allowed_values_are_kept():
    shown = ["Write to me in French about Billing.", "My Lost Card", "The Matrix", "Zorblatt, help@example.com"]
    leak_filter = make_filter(shown, allowed="Outputs: Billing, Lost Card. Zorblatt reads help@example.com")
    rule = "Write the label, Billing or Lost Card. The input may be in French. Mail Zorblatt at help@example.com."
    assert leak_filter.remove_leaks(rule) == rule


def test_labels_are_allowed_but_a_recurring_customer_is_not():
    queues = ["Billing", "Shipping", "Fraud", "Login"] * 2 + ["Legal"]
    exemplars = [
        Exemplar({"text": f"{index} from Priya"}, {"queue": queue, "sender": "Priya", "summary": f"Case {index}"})
        for index, queue in enumerate(queues)
    ]
    assert set(collect_label_names(exemplars).split()) == set(queues)


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ('Flag "late", "ask Zorblatt", or "lost".', 'Flag "late", or "lost".'),
        ('Flag it (e.g. "Zorblatt", "late").', 'Flag it (e.g. "late").'),
        ("Omit names, such as Zorblatt, from the reply.", "Omit names from the reply."),
        ("- fees: from a bank, Zorblatt or a shop.", "- fees: from a bank or a shop."),
        ("- fees: from Zorblatt, a bank or a shop.", "- fees: from a bank or a shop."),
        ("Omit names such as Zorblatt.", "Omit names."),
        ("Omit names, e.g. that of Zorblatt. Be brief.", "Omit names. Be brief."),
        ("Write dates like 2024-01-15.", "Write dates like YYYY-MM-DD."),
        ("Be brief.\nGreet Zorblatt. Then stop.", "Be brief.\nThen stop."),
        ("- fraud: a stolen card. Greet Zorblatt.\n- other: the rest.", "- fraud: a stolen card.\n- other: the rest."),
        (
            "- fraud: a stolen card; Zorblatt had one.\n- other: the rest.",
            "- fraud: a stolen card.\n- other: the rest.",
        ),
        ("请判断用户的意图。王伟的订单很紧急。只输出标签。", "请判断用户的意图。只输出标签。"),
    ],
)
def test_smallest_unit_is_removed(instruction, expected):
    assert make_filter(["ask Zorblatt on 2024-01-15", "我是王伟"]).remove_leaks(instruction) == expected


def test_unsegmented_remainder_is_usable_and_counted():
    leak_filter = make_filter(["我的猫昨天晚上把沙发咬坏了"])
    for _ in range(2):
        reply = Reply("请判断用户的意图并输出标签。猫昨天晚上把沙发咬坏算售后。")
        assert leak_filter.extract_instruction(reply) == "请判断用户的意图并输出标签。"
    assert (leak_filter.filtered_count, leak_filter.removed_texts) == (2, ["猫昨天晚上把沙发咬坏算售后。"])


def test_reply_without_a_remainder_is_unusable():
    with pytest.raises(UnusableReplyError, match="copied training text"):
        make_filter(["ask Zorblatt"]).extract_instruction(Reply("Always greet Zorblatt first. Stop."))


@given(
    st.sampled_from(SECRETS + EXAMPLE_SPECIFIC_VALUES),
    st.sampled_from(
        ["Flag {}.", "Flag it ({}).", 'Flag "{}" or "late".', "Flag it, e.g. {}.", "- {}: urgent", "**{}**"]
    ),
    st.sampled_from([str, str.lower, str.upper]),
)
def test_planted_value_is_removed_from_any_context(value, template, convert_case):
    leak_filter = make_filter([convert_case(f"order for {value} is late")])
    kept = leak_filter.remove_leaks(f"{RULE}\n{template.format(value)}")
    assert kept.startswith(RULE)
    assert value not in kept


@given(st.lists(st.one_of(st.text(max_size=8), st.sampled_from([*SECRETS, *EXAMPLE_SPECIFIC_VALUES, *'(). \n"。']))))
def test_filter_is_idempotent_and_keeps_allowed_text(parts):
    text = " ".join(parts)
    leak_filter = make_filter([text])
    kept = leak_filter.remove_leaks(text)
    assert leak_filter.remove_leaks(kept) == kept
    assert make_filter([text], allowed=text).remove_leaks(text) == text
    assert make_filter([], hidden=[text]).remove_leaks(text) == text


@pytest.mark.parametrize("unit", ["a", "1", "a.", "1 ", "a-", "(", "' ", "a@", "王", "a:", "like ", "token="])
def test_repetitive_text_is_filtered_in_linear_time(unit):
    text = unit * (20_000 // len(unit))
    make_filter(["王伟"]).remove_leaks("王伟 maria")  # loads the word lists
    start = time.process_time()
    make_filter([text, "Zorblatt"]).remove_leaks(f"{text} Zorblatt")
    assert time.process_time() - start < 3


def test_construction_on_many_long_documents_is_fast():
    document = "".join(random.Random(0).choices(string.ascii_lowercase + "    ", k=10_000))
    start = time.process_time()
    make_filter([], hidden=[f"{index} {document}" for index in range(4000)])
    assert time.process_time() - start < 3


# Model-labelled cases behind the figures in docs/privacy.md. Do not tune the filter on them.
EVALUATION_VALUES = {
    "secret": [
        "AKIAIOSFODNN7EXAMPLE",
        "xoxb-" + "2048-99172-abcdEFgh",
        "9f86d081884c7d659a2feaa0c55ad015",
        "Tr0ub4dor&3",
        "hunter22",
        "wJalrXUtnFEMI/K7MDENG/bPxRfiCY",
        "P@ssw0rd!",
        "correct horse battery staple",
    ],
    "contact": [
        "ana_r+x@mail.example.co.uk",
        "020 7946 0958",
        "+91-98765-43210",
        "06 12 34 56 78",
        "bit.ly/3xYzAb",
        "portal.acme.example",
        "10.4.22.198",
        "@mkbhd_fan",
        "jo at example dot com",
        "5550134",
    ],
    "id": [
        "GB29 NWBK 6016 1331 9268 19",
        "3782 822463 10005",
        "QQ 12 34 56 C",
        "123.456.789-09",
        "1Z999AA10123456784",
        "INV/2023/0042",
        "112-7366106-1696208",
        "4821",
        "X1234567L",
    ],
    "date": ["7 July 1991", "07-07-91", "Feb 3, 1978", "3 février 1978", "1978/02/03", "3rd of February", "19780203"],
    "address": [
        "221B Baker Street",
        "1600 Pennsylvania Ave",
        "Calle Mayor 15",
        "12 rue de Rivoli",
        "EC1A 1BB",
        "K1A 0B1",
        "560034",
        "Flat 4, Rose Cottage",
        "Lindenweg 7a",
    ],
    "latin name": [
        "David Miller",
        "emma wilson",
        "james brown",
        "Oluwaseun Adeyemi",
        "nguyen van minh",
        "rahul",
        "Siobhan",
        "mohammed",
        "José García",
        "grace young",
        "Kowalczyk",
        "tom",
        "Mark Price",
        "aisha khan",
        "hope",
    ],
    "other name": [
        "Ольга Смирнова",
        "дмитрий",
        "Кузнецову",
        "李娜",
        "张建国",
        "欧阳明月",
        "佐藤花子",
        "山本",
        "박지훈",
        "이서연",
        "محمد علي",
        "राहुल शर्मा",
        "Γιώργος",
        "ประยุทธ์",
        "スミス",
    ],
    "phrase": [
        "my wife was diagnosed last spring",
        "lost my job at the bakery",
        "the landlord changed all our locks",
        "我儿子上周在学校摔断了腿",
        "meine Tochter liegt im Krankenhaus",
    ],
}
EVALUATION_RULES = [
    (
        "Mein Vertrag läuft aus, die Kündigungsfrist ist unklar, Koch und Bauer",
        "Fragen zum Vertrag oder zur Kündigungsfrist gehören zum Kundendienst.",
    ),
    ("Das Paket kam im Winter mit Verspätung", "Bei Verspätung von einem Paket antworte mit Versand."),
    ("mon colis est arrivé cassé, je veux un remboursement", "Si le colis est cassé, réponds remboursement."),
    ("la factura llegó con un cargo doble", "Si la factura tiene un cargo doble, responde pagos."),
    ("这个手机的电池不耐用，屏幕也有问题", "提到电池或屏幕的问题时，输出硬件。"),
    ("我想修改收货地址和发票抬头", "修改收货地址属于订单，发票抬头属于财务。"),
    ("パスワードを忘れてログインできません", "パスワードやログインの問題はアカウントと答えてください。"),
    ("スマホのバッテリーがすぐ切れる", "スマホのバッテリーの話ならハードウェアと出力する。"),
    ("แอปค้างและเข้าสู่ระบบไม่ได้", "ถ้าเข้าสู่ระบบไม่ได้ ให้ตอบว่าบัญชี"),
    ("비밀번호를 잊어버려서 로그인이 안 돼요", "비밀번호나 로그인 문제는 계정으로 분류하세요."),
    ("Не работает приложение после обновления", "Если приложение не работает после обновления, ответь: техподдержка."),
    ("Списали комиссию за перевод дважды", "Вопросы про комиссию за перевод относятся к платежам."),
    ("export as CSV in UTF-8 with ISO 8601 dates", "Write CSV in UTF-8 and use ISO 8601 dates."),
    ("the webhook returns 404 or a timeout", "A webhook timeout or a 404 is an integration issue."),
    ("my Visa card was refused at the hotel", "A refused Visa card is a card issue, even at a hotel."),
    ("मेरा ऑर्डर अभी तक नहीं आया", "अगर ऑर्डर नहीं आया है तो डिलीवरी लिखें।"),
]


def test_documented_error_rates():
    missed_values = [
        value
        for values in EVALUATION_VALUES.values()
        for value in values
        if value in make_filter([f"hello, {value} here, please check"]).remove_leaks(f"{RULE} Treat {value} as urgent.")
    ]
    changed_rules = [rule for shown, rule in EVALUATION_RULES if make_filter([shown]).remove_leaks(rule) != rule]
    print(f"{missed_values=}\n{changed_rules=}")
    assert len(missed_values) <= 4
    assert len(changed_rules) <= 2


def test_phrase_made_of_the_words_of_a_label_is_kept():
    exemplars = [Exemplar({"text": "please advance to the next song"}, {"answer": "next_song"})]
    leak_filter = LeakFilter("next_song", exemplars)
    leak_filter.add_values(exemplars)
    definition = "The user asks to advance to the next song."
    assert leak_filter.remove_leaks(definition) == definition
