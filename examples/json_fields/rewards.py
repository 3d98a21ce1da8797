import json

from task import read_object


def fields(prompt, completion, example):
    """Partial credit: the share of fields that are right. A field that nobody asked for counts against it."""
    truth, found = json.loads(example["answer"]), read_object(completion) or {}
    wrong = [key for key in truth | found if key not in truth or found.get(key) != truth[key]]
    if wrong:
        print("wrong or missing:", *wrong)  # kept with the rollout, and shown in the report
    return 1 - len(wrong) / len(truth | found)
