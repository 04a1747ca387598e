"""Usage: python -m benchmarks.lookup MODEL.pte

Counts a reply's tokens for each pass after its prompt, with prompt lookup. The counts do not depend
on the GPU. The prompts are model-written, and lookup's settings were chosen on others.
"""

import sys

from anodize.llm import Conversation, ExportedModel

_REPLY_TOKENS = 128

_NOTICE = (
    "The ferry between Harwick and the island of Lunde will not run from 3 to 17 November, while "
    "its engines are replaced. A smaller boat will carry foot passengers twice a day, at 8 in the "
    "morning and 5 in the afternoon. Cars can cross by the northern bridge, which adds about forty "
    "minutes. Season tickets will be extended by two weeks."
)
_LETTER = (
    "Dear Mr. Okafor, thank you for you're letter of last week. We has checked the heating in your "
    "flat, and the enginer found that the pump was broken. A new one will be fited on Monday "
    "morning, so please make sure that somebody is at home."
)
_CODE = """def longest_word(lines):
    best = ""
    for line in lines:
        for word in line.split():
            if len(word) > len(best):
                best = word
    return best
"""
_STAFF = (
    "Priya Nair is a nurse at Westfield Clinic. Tom Becker drives a bus for Metro Lines. Sofia "
    "Rossi teaches chemistry at Hillside School. Omar Haddad is a chef at the Blue Door Restaurant."
)
_REPORT = (
    "A study of 1,400 office workers in Sweden found that those who cycled to work took fewer sick "
    "days than those who drove. The researchers, led by Karin Holm of Uppsala University, followed "
    "the workers for six years. The effect was largest for people over fifty. The authors warn "
    "that healthier people may simply be more likely to cycle."
)
_QUERY = "select name, price from products where price > 100 and stock > 0 order by price desc;"
PROMPTS = {
    "Editing": [
        f"Correct the mistakes in this letter:\n\n{_LETTER}",
        f"Add type hints to this function:\n\n{_CODE}",
        f"Write this query with its keywords in capitals:\n\n{_QUERY}",
        f"Change Sweden to Norway in this paragraph:\n\n{_REPORT}",
    ],
    "Extraction": [
        f"{_STAFF}\n\nList every person with their workplace.",
        f"{_NOTICE}\n\nHow can passengers and cars cross while the ferry is away?",
        f"{_REPORT}\n\nWhat did the study find, and who led it?",
        f"Extract the dates and times from this notice:\n\n{_NOTICE}",
    ],
    "Summaries": [
        f"Summarize this notice:\n\n{_NOTICE}",
        f"{_LETTER}\n\nSummarize the letter.",
        f"Summarize this report:\n\n{_REPORT}",
        f"{_STAFF}\n\nSum this up in one paragraph.",
    ],
    "Open questions": [
        "Why do leaves change colour in autumn?",
        "How should I start learning the guitar?",
        "What caused the fall of the Roman Empire?",
        "Suggest a plan for a rainy weekend.",
        "How do bridges carry their load?",
        "What is the difference between weather and climate?",
        "Tell me about the planet Mars.",
        "How can I become a better cook?",
    ],
}


def main(path: str) -> None:
    model = ExportedModel(path)
    for kind, prompts in PROMPTS.items():
        tokens = passes = 0
        for prompt in prompts:
            conversation = Conversation(model)
            "".join(conversation.reply(prompt, _REPLY_TOKENS))
            tokens += conversation.statistics.reply_tokens
            passes += conversation.statistics.passes
        print(f"{kind}: {tokens} tokens in {passes} passes, {tokens / passes:.2f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
