"""The console's modules, called on one page: Markdown against markdown-it, tokens and readings."""

import math
import random
from html.parser import HTMLParser

from markdown_it import MarkdownIt

from saltern.contracts.state.board import Board
from saltern.frontends.context import LOADING

RENDER = """async ([texts, size]) => {
  const { Markdown } = await import("./console/markdown/markdown.js");
  return texts.map((text) => {
    const markdown = new Markdown();
    for (let at = 0; size && at < text.length; at += size) {
      markdown.append(text.slice(at, at + size));
    }
    markdown.append(size ? "" : text, { last: true });
    for (const caption of markdown.element.querySelectorAll("figcaption")) caption.remove();
    return markdown.element.innerHTML;
  });
}"""
DOCUMENTS = [
    "# One #\n## Two *b*\n####### seven\n#none\n\nUnder\n===\n\nLined\n---\n\n* * *",
    "***both*** **a *b* c** *a **b** c* __u__ snake_case_name 2 * 3 * 4 ~~gone~~ **open",
    "`a*b*` `` a`b `` ` `` ` `open \\*plain\\* \\\\ &amp; &#x1F9A9; &#233; &no; a\\\nb  \nc",
    "1. a\n   - b\n     - c\n\n       more\n2. d\n\n   ```py\n   x\n\n    y\n   ```\n7) e\n8) f",
    "Text\n2. not a list\n1. a list\n- a\n-\n- b\nlazy\n\n+ c\n\t+ tabbed",
    "> a\nlazy\n> > b\n>\n> - c\n> ```\n> d\n\nafter",
    "Intro\n| a | b | c |\n|:--|:-:|--:|\n| `x\\|y` | **z** |\n| 1 | 2 | 3 | 4 |\n\nafter",
    "````\n```\n\tfunc <b>\n````\n~~~ sh\nunclosed\n",
    "    code\n\n      more\n\ntext\n    continued",
    '[a *b*](https://a.test/x_(y) "t") <https://b.test/> *[c*](<https://c.test/>) [no] [a](',
    "<script>alert(1)</script> <img src=x onerror=alert(1)> [x](javascript:alert(1))",
]
PREFIXES = ["", "", "", "- ", "* ", "1. ", "2. ", "> ", "  ", "   ", "  - ", "# ", "```", "---"]
WORDS = ["a", "é", " ", " ", " b ", "*", "**", "_", "`", ".~~", ".", "\\*", "[l](https://a.test/)"]
# Each step is [seconds, tokens generated in all, cumulative counts of first tokens], or null.
HISTORY = """async steps => {
    const {History} = await import("/console/live/history.js");
    const {readMetrics} = await import("/console/live/reading.js");
    const history = new History();
    for (const step of steps) {
        if (step === null) { history.interrupt(); continue; }
        const [seconds, tokens, counts = [0, 0, 0]] = step;
        const text = [
            'saltern_engine_up{model_name="m"} 1.0',
            `saltern_generation_tokens_total{model_name="m"} ${tokens}`,
            ...["1.0", "2.0", "+Inf"].map((le, at) =>
                `saltern_time_to_first_token_seconds_bucket{le="${le}"} ${counts[at]}`),
        ].join("\\n");
        history.add(1000 * seconds, "healthy", tokens === null ? null : readMetrics(text));
    }
    return history.points;
}"""


class Outline(HTMLParser):
    """Tags and text, without the differences that are meant."""

    def __init__(self, html, heading_shift=0):
        super().__init__()
        self.items, self.shift, self.in_code = [], heading_shift, False
        self.feed(html)

    def name(self, tag):
        return f"h{min(6, int(tag[1]) + self.shift)}" if tag[1:].isdigit() else tag

    def handle_starttag(self, tag, attributes):
        self.in_code |= tag == "pre"
        given = dict(attributes)
        align = (given.get("style") or given.get("class") or "").removeprefix("text-align:")
        if tag not in ("div", "figure", "tbody"):
            facts = given.get("href"), given.get("start"), tag in ("th", "td") and align
            self.items.append((self.name(tag), *facts))

    def handle_endtag(self, tag):
        self.in_code &= tag != "pre"
        if tag not in ("div", "figure", "tbody", "br", "hr"):
            self.items.append(("/" + self.name(tag),))

    def handle_data(self, text):
        text = text.rstrip() if self.in_code else " ".join(text.split())
        self.items += [text] if text else []


def reference(text):
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
    tokens = parser.enable(["table", "strikethrough"]).parse(text)
    for token in tokens:
        token.hidden = False  # the console has no tight lists
    return Outline(parser.renderer.render(tokens, parser.options, {}), heading_shift=2).items


def random_documents(count):
    draw = random.Random(0)

    def line():
        words = draw.choices(WORDS, k=draw.randrange(7))
        return "".join(draw.choices(PREFIXES, k=draw.randrange(3)) + words)

    return ["\n".join(line() for _ in range(draw.randint(1, 6))) for _ in range(count)]


def test_it_agrees_with_markdown_it_however_the_text_is_cut(page):
    texts = DOCUMENTS + random_documents(400)
    whole = page.evaluate(RENDER, [texts, 0])
    wrong = [t for t, html in zip(texts, whole, strict=True) if Outline(html).items != reference(t)]
    assert wrong == []
    for size in (1, 7):
        assert page.evaluate(RENDER, [texts, size]) == whole


def test_only_safe_links_and_no_images(page, server):
    links = {
        "see https://a.test/a_(b), or (https://b.test/c).": [
            "https://a.test/a_(b)",
            "https://b.test/c",
        ],
        "[https://a.test/](https://b.test/) <mailto:a@a.test>": [
            "https://b.test/",
            "mailto:a@a.test",
        ],
        "![alt](https://a.test/secret.png)": ["https://a.test/secret.png"],
        "[a](JavaScript:x) [a](<java\tscript:x>) [a](data:text/html,x) ![a](data:image/png,x)": [],
        f"[a](/terminate) [a](//a.test) [a](http://127.0.0.1:{server.port}/terminate)": [],
    }
    for html, hrefs in zip(page.evaluate(RENDER, [[*links], 0]), links.values(), strict=True):
        tags = [item for item in Outline(html).items if type(item) is tuple]
        assert {tag[0].strip("/") for tag in tags} <= {"p", "a"}
        assert [tag[1] for tag in tags if tag[0] == "a"] == hrefs


def test_a_finished_block_is_not_drawn_again(page):
    changes = page.evaluate("""async () => {
      const { Markdown } = await import("./console/markdown/markdown.js");
      return ["Some *text*.\\n\\n", "- an *item*\\n", "    code\\n", "a|b\\n-|-\\n"].map((unit) => {
        const markdown = new Markdown();
        markdown.append(unit.repeat(500));
        const observer = new MutationObserver(() => {});
        observer.observe(markdown.element, { childList: true, subtree: true });
        markdown.append(unit);
        return observer.takeRecords().reduce((sum, each) => sum + each.addedNodes.length, 0);
      });
    }""")
    assert all(0 < count < 20 for count in changes)


def test_hostile_text_makes_a_shallow_tree_of_its_own_size(page):
    units = ["> ", "- ", "*", "*a ", "[", "[a](", '[a](b "', "`a``", "<https:", "a|", "\\", " "]
    texts = [unit * 5000 + "x" for unit in units]
    texts += ["*a " * 2000 + "b* " * 2000, "a|" * 2000 + "\n" + "-|" * 2000 + "\nb" * 2000]
    shapes = page.evaluate(
        """async (texts) => {
          const { Markdown } = await import("./console/markdown/markdown.js");
          const depth = (node) => 1 + [...node.children].reduce((a, b) => Math.max(a, depth(b)), 0);
          return texts.map((text) => {
            const markdown = new Markdown();
            markdown.append(text, { last: true });
            return [depth(markdown.element), markdown.element.querySelectorAll("*").length];
          });
        }""",
        texts,
    )
    for text, (depth, elements) in zip(texts, shapes, strict=True):
        assert depth < 64 and elements < len(text), text[:20]


def test_a_character_split_across_tokens_is_one_mark(page):
    pieces = [(b"a", 0.9), (b" \xf0\x9f", 0.5), (b"\xa6", 1), (b"\xa9", 0.5), (b"!", 0.5)]
    pieces += [(b"\xc3", 0.01)]  # cut off
    tokens = [{"bytes": list(data), "logprob": math.log(share)} for data, share in pieces]
    marks = page.evaluate(
        """async (tokens) => {
          const view = new (await import("./console/chat/tokens.js")).TokenView();
          for (const token of tokens) view.append([token]);
          view.append([], { last: true });
          return [...view.element.children].map((mark) => [mark.textContent, mark.classList[1]]);
        }""",
        tokens,
    )
    assert marks == [["a", "band-0"], [" 🦩", "band-2"], ["!", "band-1"], ["\ufffd", "band-3"]]


def test_what_is_worked_out_from_readings(page):
    def values(name, *steps):
        return [point.get(name) for point in page.evaluate(HISTORY, steps)]

    assert values("generated", [0, 500], [2, 520], [3, 520]) == [None, 10, 0]
    # A new server, an unreachable one, a hidden page and a clock set back: none gives a spike.
    assert values("generated", [0, 500], [1, 7], [2, 9]) == [None, None, 2]
    assert values("generated", [0, 0], [1, None], [2, 900], [3, 901]) == [None, None, None, 1]
    assert values("generated", [0, 0], None, [1, 900], [2, 901]) == [None, None, 1]
    assert values("generated", [9, 0], [1, 900], [2, 901]) == [None, 1]
    # Earlier requests do not count, and the latest only for ten seconds.
    waits = [[0, 0, [50, 50, 50]], [1, 0, [51, 53, 54]], [11, 0, [51, 53, 54]]]
    assert values("firstToken50", *waits) == [None, 1.5, None]
    assert values("firstToken99", *waits) == [None, 2, None]
    assert len(values("time", *([10 * index, 0] for index in range(200)))) == 91  # 15 minutes

    board = Board()
    messages = [board.health().detail]
    board.record_death("crash", "it failed while loading.")
    messages.append(board.health().detail)
    board.update(phase="ready", draining=True)
    messages += [board.health().detail, LOADING, "Something else."]
    read = """async messages => {
        const {readFailure} = await import("/console/live/reading.js");
        return messages.map(message => readFailure({status: 503, message}).state);
    }"""
    states = ["loading", "restarting", "stopping", "loading", "unhealthy"]
    assert page.evaluate(read, messages) == states
