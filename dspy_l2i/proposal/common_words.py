"""English words that instructions use, which alone are never a name, a secret or the content of a phrase."""

import calendar

_GRAMMAR = """
a about after all also always am an and any are as at be because been before being both but by can cannot d did do does
each either else every for from had has have he her here his how i if in into is it its just ll m me more most must my
never no none not of on once one only or other otherwise our re s she should so some such t than that the their them
then there these they this those to up use ve was we were what when where whether which while who why with without would
yes you your
"""
_VERBS = """
add analyse analyze answer apply assign avoid begin calculate categorize check choose classify compare compute consider
convert copy count create decide describe determine ensure explain extract find first focus follow generate give given
identify ignore include keep know leave list look make mark match name note omit output pick please prefer preserve
produce provide read remove replace reply report respond return rewrite select set start state summarize think translate
treat want write
"""
_HEADINGS = """
categories category context criteria date definitions details error example examples false field fields final format
goal guidelines important input inputs instruction instructions label labels message notes null number outputs priority
question request requirements response result role rule rules step steps subject summary task text true type unknown
user word words html http json yaml
"""
_LANGUAGES = """
arabic chinese dutch english french german greek hebrew hindi italian japanese korean latin polish portuguese russian
spanish swedish turkish
"""
_DATES = " ".join([*calendar.month_name, *calendar.day_name]).casefold()

COMMON_WORDS = frozenset(f"{_GRAMMAR} {_VERBS} {_HEADINGS} {_LANGUAGES} {_DATES}".split())
