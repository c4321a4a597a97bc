import re
from itertools import product

from qmesh.broker import PreconditionFailedError
from qmesh.broker.patterns import compile_pattern
from qmesh.testing import TestCase

NAMES = ["".join(each) for each in product(["", "amq.", "a", "<b", "é"], ["", "1", "-&", "x y"], ["", ".dead", "{"])]


class PatternTests(TestCase):
    def test_it_matches_what_a_backtracking_engine_does(self):
        for pattern in [
            "",
            ".*",
            r"^amq\.",
            r"^\w+$",
            r"\d|\s",
            r"^[\w\-.]{2,4}$",
            r"^[^\W\d]",
            r"\bdead\b",
            r"\<b",
            "a{",
            "[&[]",
            r"^(?!amq\.).*",
            r"^(?!amq\.|a)(?=.*(1|y))(.*d|.*\{)$",
            r".*(?<!\.dead)$",
            r"^(?!a).*(?<=d)$",
            "^((?!dead).)*$",
            "(?i)^AMQ",
        ]:
            matches = compile_pattern(pattern)
            expected = [name for name in NAMES if re.search(pattern, name, re.ASCII)]
            self.assertEqual(list(filter(matches, NAMES)), expected, pattern)
            self.assertTrue(expected, pattern)

    def test_posix_classes_and_ignoring_case(self):
        self.assertEqual(list(filter(compile_pattern("^Q[[:digit:]]$", True), ["q1", "q:", "Q2"])), ["q1", "Q2"])

    def test_a_pattern_that_would_backtrack_for_ever_is_answered(self):
        self.assertFalse(compile_pattern("^(a+)+$")("a" * 254 + "!"))

    def test_a_refusal_names_the_pattern_and_the_reason(self):
        for pattern, reason in [
            ("*", "repetition operator missing"),
            ("(", "unclosed group"),
            ("^(?!a", "look-around"),
            ("a(?!b)", "look-around"),
            ("^(?!a)b|c", "look-around"),
            (r"(a)\1", "backreferences"),
            ("((a?){90}){90}", "too large"),
            ("a{99}{99}", "too large"),
            (r"\w{600,}", "too large"),
            (r"\pL", r"\p is not supported"),
            ("(?ix)a", "is not supported"),
            ("[a-é]", "ASCII"),
            ("a" * 4097, "4096 characters"),
        ]:
            error = self.assertRaises(PreconditionFailedError, compile_pattern, pattern)
            self.assertIn(repr(pattern[:200]), str(error))
            self.assertIn(reason, str(error))
