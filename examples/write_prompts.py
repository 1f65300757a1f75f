"""Has a chat model write varied prompts, for training a draft head when no real ones are at hand.

    python write_prompts.py HuggingFaceTB/SmolLM2-360M-Instruct 1200 > prompts.jsonl

The model gets the opening words of a user's turn and writes the rest, as in Magpie (arXiv 2406.08464).
"""

import json
import random
import sys

from nebulasd import LLM, SamplingParams

TOPICS = """farming, music, a city, the sea, sport, health, money, school, a family, travel, cooking, law,
history, space, animals, weather, art, films, computers, energy, an election, a company, language, physics,
biology, chemistry, a war, religion, books, trains, work, friendship, games, medicine, a court case, shopping,
the internet, geography, a festival, psychology, statistics, buildings, television, a scientist"""
# Each task has the words that open its prompt, the most tokens that the model adds, and the closing words.
TASKS = [
    ("I have a question about {topic}.", 40, ""),
    ("I need some advice on {topic}.", 40, ""),
    ("On the subject of {topic}: who", 16, ""),
    ("On the subject of {topic}: explain", 24, ""),
    ("Write a story about {topic} in which", 24, ""),
    ("My subject is {topic}. Write a", 32, ""),
    ("Imagine that you are an expert on {topic} and", 32, ""),
    ("For a program about {topic}, write a Python function that", 32, ""),
    ("Write a program that", 32, ""),
    ("Solve this word problem about {topic}, step by step. There are {number}", 56, ""),
    ("Here is a maths problem about {topic}. If", 56, ""),
    ('Translate into {language} this sentence about {topic}: "', 32, ""),
    ("Here is a news report about {topic}.\n\nOn", 112, "\n\nSummarize the report."),
    ("Here is an encyclopedia's entry on {topic}.\n\nThe", 96, "\n\nWhich facts does the passage give?"),
]


def write_prompts(llm: LLM, count: int) -> list[str]:
    rng = random.Random(0)
    turn = [{"role": "user", "content": "OPENING"}]
    before = llm.get_tokenizer().apply_chat_template(turn, tokenize=False).split("OPENING")[0]
    tasks = [TASKS[index % len(TASKS)] for index in range(count)]
    openings = [
        opening.format(
            topic=rng.choice(TOPICS.split(",")).strip(),
            number=rng.randrange(2, 100),
            language=rng.choice(["French", "German", "Spanish"]),
        )
        for opening, _, _ in tasks
    ]
    params = [
        SamplingParams(temperature=0.9, top_p=0.95, seed=seed, min_tokens=most // 4, max_tokens=most)
        for seed, (_, most, _) in enumerate(tasks)
    ]
    results = llm.generate([before + o for o in openings], params, add_special_tokens=False, use_tqdm=True)
    return [opening + result.text + task[2] for opening, result, task in zip(openings, results, tasks)]


if __name__ == "__main__":
    if len(sys.argv) != 3 or not sys.argv[2].isdigit():
        sys.exit("usage: python write_prompts.py MODEL COUNT > prompts.jsonl")
    with LLM(target=sys.argv[1], draft="none", quantization="int8") as engine:
        for prompt in write_prompts(engine, int(sys.argv[2])):
            print(json.dumps({"prompt": prompt}))
