"""The texts that the models are given. The long English ones are paragraphs of Python's own manual."""

import inspect
import random
import textwrap
from pydoc_data.topics import topics

# About 25 tokens each.
PROMPTS = [
    "Translate to German: The old lighthouse keeper climbed the stairs every evening to watch the ships come home.",
    "Answer the question. If a train leaves at nine and the journey takes three hours, at what time does it arrive?",
    "Summarize: The council met on Tuesday and agreed to repair the bridge, although nobody could say who would pay.",
    "Is this review positive or negative? The soup was cold, the waiter was rude, and we will not be going back.",
]
UNSEEN_PROMPTS = [
    "The committee's report, which took two years to write, concluded that the river had been polluted for decades.",
    "What a wonderful film!",
    "Explain in simple words why the sky is blue during the day but turns red and orange at sunset. Mention how "
    "light of different colours is scattered by the air, and give one example from everyday life that a child "
    "of eight could try at home with a glass of water, a little milk and a torch.",
]
UNSEEN_ANSWERS = [
    "The river was polluted.",
    "positive",
    "Blue light is scattered more than red light is, by the air.",
]
GERMAN = [
    "Der Gemeinderat hat am Dienstag beschlossen, die alte Brücke über den Fluss zu erneuern.",
    "Niemand konnte allerdings sagen, wer die Arbeiten am Ende bezahlen soll und wie lange sie dauern.",
    "Meine Großmutter fährt jeden Sommer mit dem Zug an die Ostsee, weil sie das Fliegen nicht verträgt.",
    "Die Suppe war kalt, der Kellner unfreundlich, und wir werden das Gasthaus wohl nicht wieder besuchen.",
    "Forscher aus Heidelberg haben ein Verfahren entwickelt, mit dem sich Batterien schneller laden lassen.",
    "Nach dem Gewitter standen viele Keller unter Wasser, und die Feuerwehr war die ganze Nacht im Einsatz.",
]


def paragraphs() -> list[str]:
    """Each has at least 36 words. Their order is random, and the same in every run."""
    found = {" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n")}
    prose = sorted(text for text in found if len(text.split()) >= 36 and text[0].isupper() and text.endswith("."))
    return random.Random(0).sample(prose, len(prose))


def other_kinds(count: int) -> list[list[str]]:
    """Code, German and capitals, on which no tool is calibrated."""
    source = inspect.getsource(textwrap)
    return [
        [source[start:][:400] for start in range(600, 600 * (count + 1), 600)],
        [" ".join((GERMAN * count)[start:][:3]) for start in range(count)],
        [text.upper() for text in paragraphs()[-count:]],
    ]
