"""Small data sets written for the examples. All of it is model-labelled, and the tickets come from templates."""

import random
from itertools import cycle

import dspy

OPPOSITES = """
hot:cold big:small fast:slow happy:sad open:closed early:late rich:poor strong:weak wet:dry full:empty good:bad
high:low long:short clean:dirty thick:thin wide:narrow deep:shallow loud:quiet young:old true:false up:down left:right
day:night black:white win:lose buy:sell push:pull love:hate before:after inside:outside north:south east:west first:last
always:never cheap:expensive safe:dangerous alive:dead top:bottom front:back friend:enemy war:peace male:female
positive:negative public:private import:export increase:decrease maximum:minimum success:failure remember:forget
accept:reject visible:invisible legal:illegal possible:impossible major:minor active:passive internal:external
above:below more:less best:worst yes:no
"""

PAST_TENSES = """
walk:walked jump:jumped play:played cook:cooked paint:painted open:opened call:called help:helped wash:washed
visit:visited clean:cleaned dance:danced smile:smiled move:moved bake:baked carry:carried study:studied try:tried
stop:stopped plan:planned go:went eat:ate see:saw take:took give:gave make:made write:wrote speak:spoke drive:drove
swim:swam sing:sang drink:drank run:ran buy:bought bring:brought think:thought teach:taught catch:caught sleep:slept
keep:kept feel:felt find:found tell:told sell:sold build:built send:sent spend:spent grow:grew know:knew throw:threw
fly:flew draw:drew wear:wore break:broke choose:chose stand:stood sit:sat win:won meet:met pay:paid
"""

CAPITALS = """
France:Paris Germany:Berlin Italy:Rome Spain:Madrid Portugal:Lisbon Greece:Athens Austria:Vienna Poland:Warsaw
Hungary:Budapest Ireland:Dublin Norway:Oslo Sweden:Stockholm Finland:Helsinki Denmark:Copenhagen Belgium:Brussels
Japan:Tokyo China:Beijing Thailand:Bangkok Vietnam:Hanoi Egypt:Cairo Kenya:Nairobi Peru:Lima Chile:Santiago Cuba:Havana
Canada:Ottawa Australia:Canberra Turkey:Ankara Iran:Tehran Iraq:Baghdad Nepal:Kathmandu Ghana:Accra Senegal:Dakar
Russia:Moscow Romania:Bucharest Bulgaria:Sofia Serbia:Belgrade Croatia:Zagreb Iceland:Reykjavik Latvia:Riga
Estonia:Tallinn Lithuania:Vilnius Morocco:Rabat Nigeria:Abuja Uganda:Kampala Lebanon:Beirut Jordan:Amman Qatar:Doha
Pakistan:Islamabad Bangladesh:Dhaka Philippines:Manila Venezuela:Caracas Ecuador:Quito Uruguay:Montevideo
Jamaica:Kingston Slovakia:Bratislava Slovenia:Ljubljana Albania:Tirana Armenia:Yerevan Zambia:Lusaka Tunisia:Tunis
"""

ORDER_TICKETS = [
    "Where is order {}?",
    "Please cancel order {}.",
    "I was charged twice for order {}.",
    "Order {} has not shipped yet.",
    "Can I get the invoice for order {}?",
]
ADDRESS_TICKETS = [
    "I have moved to {}, please update my address.",
    "Send the parcel to my office in {}.",
    "Do you deliver to {}?",
    "My new home is in {}.",
    "I will be staying in {} next week.",
]
PRODUCTS = ["kettle", "lamp", "jacket", "blender", "backpack"]
REVIEW_TICKETS = {
    "I love this {}, it is wonderful!": "positive",
    "This {} is terrible, I hate it.": "negative",
    "Great {}, I am very happy with it.": "positive",
    "Awful {}, a waste of money.": "negative",
    "The best {} I have ever owned!": "positive",
    "The worst {} I have ever bought.": "negative",
    "Excellent {}, highly recommended.": "positive",
    "Very disappointed with this poor {}.": "negative",
}


def parse_pairs(pairs: str) -> list[list[str]]:
    return [pair.split(":") for pair in pairs.split()]


def create_word_examples(pairs: str) -> list[dspy.Example]:
    return [dspy.Example(word=word, answer=answer).with_inputs("word") for word, answer in parse_pairs(pairs)]


def create_address_examples() -> list[dspy.Example]:
    """Return 60 tickets, each labelled with the city it names and that city's country."""
    return [
        dspy.Example(ticket=template.format(city), city=city, country=country).with_inputs("ticket")
        for (country, city), template in zip(parse_pairs(CAPITALS), cycle(ADDRESS_TICKETS))
    ]


def create_ticket_examples() -> list[dspy.Example]:
    """Return three clusters of 40 tickets, labelled with the order number, the city or the sentiment."""
    numbers = map(str, random.Random(0).sample(range(1000, 10_000), 40))
    rows = [(template.format(number), number) for number, template in zip(numbers, cycle(ORDER_TICKETS))]
    rows += [(example.ticket, example.city) for example in create_address_examples()[:40]]
    rows += [
        (template.format(product), sentiment) for product in PRODUCTS for template, sentiment in REVIEW_TICKETS.items()
    ]
    return [dspy.Example(ticket=ticket, answer=answer).with_inputs("ticket") for ticket, answer in rows]


NEW_TICKETS = ["Has order 7731 left the warehouse?", "I now live in Toronto.", "What a fantastic toaster, I love it!"]
