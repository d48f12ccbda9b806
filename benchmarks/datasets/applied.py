"""Ten application tasks: intent classification, slot extraction, date normalization and disfluency removal.

A `start_instruction` is the model-written instruction that an optimizer starts from. Changing it changes the benchmark.
"""

from functools import partial

from benchmarks.datasets import applied_parsers as parsers
from benchmarks.datasets.conversion import TaskSpec
from benchmarks.datasets.sources import Origin

POLYAI_REPO, POLYAI_COMMIT = "PolyAI-LDN/task-specific-datasets", "57ec275d8078af65b7731c2a98be812d844a6d6b"
BANKING_ORIGIN = Origin(POLYAI_REPO, POLYAI_COMMIT, "banking_data/", "applied/banking77/")
BANKING_METADATA = {
    "metric": "exact_match",
    "licence": "CC-BY-4.0",
    "credit": "Iñigo Casanueva, Tadas Temčinas, Daniela Gerz, Matthew Henderson, Ivan Vulić (2020), Efficient Intent "
    "Detection with Dual Sentence Encoders; PolyAI",
}
BANKING_INTENTS = """
card_arrival card_delivery_estimate lost_or_stolen_card declined_card_payment transaction_charged_twice request_refund
pending_transfer terminate_account
"""
TRANSFER_INTENTS = """
balance_not_updated_after_bank_transfer beneficiary_not_allowed cancel_transfer declined_transfer failed_transfer
pending_transfer receiving_money top_up_by_bank_transfer_charge transfer_fee_charged transfer_into_account
transfer_not_received_by_recipient transfer_timing
"""
CLINC_INSTRUCTIONS = {
    "banking": "Classify the intent of a customer's request to a banking assistant.",
    "home": "Classify the intent of a user's request to a home assistant.",
}
HINT3_INSTRUCTIONS = {
    "sofmattress": "Classify the intent of a customer's chat message to a mattress shop.",
    "powerplay11": "Classify the intent of a player's chat message to a fantasy sports app.",
}

TASKS = [
    TaskSpec(
        "applied",
        "banking77_8",
        BANKING_ORIGIN,
        ["train.csv", "test.csv"],
        partial(parsers.parse_banking, BANKING_INTENTS.split(), balanced=True),
        BANKING_METADATA
        | {"notes": "Eight of the 77 intents, equally many of each. The first two are easy to confuse."},
    ),
    TaskSpec(
        "applied",
        "banking77_transfers",
        BANKING_ORIGIN,
        ["train.csv", "test.csv"],
        partial(parsers.parse_banking, TRANSFER_INTENTS.split()),
        BANKING_METADATA
        | {
            "notes": "The 12 intents about transfers, which are easy to confuse.",
            "start_instruction": "Classify the intent of a bank customer's message about transfers.",
        },
    ),
    *(
        TaskSpec(
            "applied",
            f"clinc_{domain}",
            Origin("clinc/oos-eval", "828f8093932c8fe6ca7936c3d2e52903b1c523de", "data/", "applied/clinc/"),
            ["data_full.json", "domains.json"],
            partial(parsers.parse_clinc, domain),
            {
                "metric": "exact_match",
                "licence": "CC-BY-3.0",
                "credit": "Stefan Larson et al. (2019), An Evaluation Dataset for Intent Classification and "
                "Out-of-Scope Prediction; Clinc and crowd workers",
                "start_instruction": instruction,
            },
        )
        for domain, instruction in CLINC_INSTRUCTIONS.items()
    ),
    *(
        TaskSpec(
            "applied",
            f"hint3_{name}",
            Origin("hellohaptik/HINT3", "99965c892ea9a6801a87083d3861b0b04c91a4e7", "dataset/v2/", "applied/hint3/"),
            [f"{split}/{name}_{split}.csv" for split in ("train", "test")],
            parsers.parse_hint3,
            {
                "metric": "exact_match",
                "licence": "ODbL-1.0 (share-alike)",
                "credit": "Gaurav Arora, Chirag Jain, Manas Chaturvedi, Krupal Modi (2020), HINT3: Raising the bar for "
                "Intent Detection in the Wild; Haptik",
                "notes": "train was written by domain experts, and test is real chat traffic. Out-of-scope rows, and "
                "rows with an email address or a number of 7 or more digits, are left out.",
                "start_instruction": instruction,
            },
        )
        for name, instruction in HINT3_INSTRUCTIONS.items()
    ),
    TaskSpec(
        "applied",
        "snips_weather_slots",
        Origin(
            "sonos/nlu-benchmark",
            "b86ac7f1577868c42158d0dec77db50956046696",
            "2017-06-custom-intent-engines/GetWeather/",
            "applied/snips/",
        ),
        ["train_GetWeather_full.json", "validate_GetWeather.json"],
        parsers.parse_snips,
        {
            "metric": "f1",
            "licence": "CC0-1.0; publications must cite Coucke et al. (2018)",
            "credit": "Alice Coucke et al. (2018), Snips Voice Platform, arXiv:1805.10190; Snips (now Sonos) and crowd "
            "workers",
            "notes": "An output is a JSON object of slots and spans, and upstream scores F1 over the slots. Utterances "
            "that fill a slot twice are left out.",
        },
    ),
    TaskSpec(
        "applied",
        "restaurants8k_slots",
        Origin(POLYAI_REPO, POLYAI_COMMIT, "span_extraction/restaurant8k/", "applied/restaurants8k/"),
        ["train_0.json", "test.json"],
        parsers.parse_restaurants,
        {
            "metric": "f1",
            "licence": "CC-BY-4.0",
            "credit": "Sam Coope, Tyler Farghly, Daniela Gerz, Ivan Vulić, Matthew Henderson (2020), Span-ConveRT; "
            "PolyAI",
            "notes": f"Messages of {parsers.MIN_BOOKING_WORDS} or more words that follow no prompt, with at least one "
            "slot, no name slot and no repeated slot. An output is a JSON object of slots and spans.",
            "start_instruction": "Extract the booking details from a message to a restaurant. Leave out what the "
            "message does not state.",
        },
    ),
    TaskSpec(
        "applied",
        "dates_timex",
        Origin(
            "microsoft/Recognizers-Text",
            "90e968ea44dc8fda3f2e1c3e4b20aa233817488d",
            "Specs/DateTime/English/",
            "applied/recognizers_text/",
        ),
        ["DateTimeModel.json"],
        parsers.parse_timex,
        {
            "metric": "exact_match",
            "licence": "MIT",
            "credit": "Microsoft and the Recognizers-Text contributors",
            "notes": "Upstream's test cases with one date, time or duration and one TIMEX value. The split is ours.",
            "start_instruction": "Write the date, time or duration that the text mentions in TIMEX format.",
        },
    ),
    TaskSpec(
        "applied",
        "disfl_qa",
        Origin(
            "google-research-datasets/Disfl-QA", "1f0c16171c77b3d3408be92c485f11b8998a9189", "", "applied/disfl_qa/"
        ),
        ["train.json", "test.json"],
        parsers.parse_disfl_qa,
        {
            "metric": "rouge_l",
            "licence": "CC-BY-4.0; the questions come from SQuAD (CC BY-SA 4.0)",
            "credit": "Aditya Gupta, Jiacheng Xu, Shyam Upadhyay, Diyi Yang, Manaal Faruqui (2021), Disfl-QA; Google "
            "and its raters",
            "notes": f"Disfluent questions of up to {parsers.MAX_QUESTION_WORDS} words.",
            "start_instruction": "Clean up the transcribed question.",
        },
    ),
]
