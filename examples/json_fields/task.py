"""A task that is not mathematics: read an order out of a customer's message, as JSON."""

import json
import random

from rewardline import Example, Grade, Task

NAMES = ["Amara", "Bruno", "Chen", "Dana", "Emil", "Farah", "Goran", "Hana", "Ivo", "Jules", "Keiko", "Lars"]
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Turin", "Osaka", "Quito", "Leeds", "Porto", "Dakar"]
ITEMS = ["lamps", "chairs", "kettles", "mirrors", "blankets", "clocks", "rugs", "vases"]
MESSAGES = [
    "Hi, this is {name}. Please send {count} {item} to {city}.",
    "{name} in {city} would like {count} {item}.",
    "Could you ship {count} {item} to {city}? Thanks, {name}",
    "Order for {name}: {item}, {count} of them, going to {city}.",
]


def read_object(text):
    """The first JSON object in a text, or None."""
    try:
        found, _ = json.JSONDecoder().raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        return None
    return found if text.count("{") == 1 else None  # several candidates are no answer


class Orders(Task):
    def generate(self, data):
        rng, examples = random.Random(0), {}
        while len(examples) < 1000:
            order = {
                "name": rng.choice(NAMES),
                "city": rng.choice(CITIES),
                "item": rng.choice(ITEMS),
                "count": rng.randint(2, 30),
            }
            message = rng.choice(MESSAGES).format(**order)
            examples[message] = Example(message, json.dumps(order))
        made = list(examples.values())
        return {"test": made[:200], "train": made[200:]}

    def instruction(self, style, answer_format):
        thinking = "Think step by step, then reply" if style == "cot" else "Reply"
        return f'{thinking} with one JSON object that has the keys "name", "city", "item" and "count".'

    def grade(self, example, text):
        found = read_object(text)
        if found is None:
            return Grade(False)
        is_bare = text.strip().startswith("{") and text.strip().endswith("}")
        return Grade(found == json.loads(example.answer), json.dumps(found), well_formed=is_bare, valid=True)
