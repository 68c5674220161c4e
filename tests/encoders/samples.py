"""The models and texts of the encoder tests."""

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

CLS, SEP = 101, 102
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "  A cat sleeps on the\twindowsill.\n",
    "Ünïcödé: CAFÉ, naïve, İstanbul, ΟΔΟΣ, 東京の人口, 🦩 and a [MASK] too",
    "x",
    "The population of Paris is about two million; it isn't the largest city, though.",
    " ".join(f"Item {number} weighs {number * 7} grams." for number in range(14)),
]


def words(count):
    """Text of so many tokens, without the two special ones."""
    some = ("one", "two", "red", "cat", "sun", "big", "run")
    return " ".join(some[index * index % 13 % 7] for index in range(count))
