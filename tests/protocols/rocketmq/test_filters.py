from qmesh.broker.topics import filters
from qmesh.broker.topics.errors import FilterError
from qmesh.protocols.rocketmq.server.server_connection import as_refusal
from qmesh.protocols.rocketmq.wire.properties import encode_properties
from qmesh.testing import TestCase
from tests.protocols.rocketmq.harness import compile_filter

MESSAGE = encode_properties(
    {"TAGS": "paid", "n": "5", "big": "9007199254740993", "x": "1.5", "ok": "true", "who": "o'neil", "notes": "a"}
)


class FilterTests(TestCase):
    def test_tags(self):
        self.assertEqual(filters.parse_filter("TAG", "*"), filters.EVERYTHING)
        self.assertEqual(filters.parse_filter(None, ""), filters.EVERYTHING)
        self.assertTrue(compile_filter("TAG", "new || paid")(MESSAGE))
        self.assertFalse(compile_filter("TAG", "pai")(MESSAGE))
        self.assertFalse(compile_filter("TAG", "paid")("OLD_TAGS\x01paid\x02"))
        self.assertFalse(compile_filter("TAG", "paid")("paid\x02"))

    def test_sql_that_matches(self):
        for expression in (
            "(TAGS is not null and TAGS in ('new', 'paid')) and (n is not null and n between 0 and 5)",
            "n > 4 AND n >= 5L AND n < 1e1 AND n <= 5.0 AND n <> -5 AND x = 1.5 AND 6 > n",
            "big > 9007199254740992",
            "ok AND ok = TRUE AND NOT FALSE",
            "who = 'o''neil' and who contains 'ne' and who startswith 'o' and who not endswith 'x'",
            "absent IS NULL AND notes IS NOT NULL -- a comment",
            "absent = 1 OR /* unknown or true */ n = 5",
            "NOT (absent = 1 AND n = 6)",
            "n NOT BETWEEN 6 AND 7 AND TAGS NOT IN ('new')",
            "n = 1 AND n = 2 OR n = 5",
            "(" * 2000 + "n = 5" + ")" * 2000,
            " OR ".join(f"n = {n}" for n in range(1000, 0, -1)),
        ):
            self.assertTrue(compile_filter("SQL92", expression)(MESSAGE), expression)

    def test_sql_that_is_false_or_unknown(self):
        for expression in (
            "n = 6",
            "n = '5.0'",
            "absent = 1",
            "NOT (absent = 1)",
            "absent <> 'x'",
            "absent NOT IN ('x')",
            "absent NOT CONTAINS 'x'",
            "who > 1",
            "NOT (who > 1)",
        ):
            self.assertFalse(compile_filter("SQL92", expression)(MESSAGE), expression)

    def test_text_too_long_for_a_double_is_no_number(self):
        matches = compile_filter("SQL92", "n = 1")
        self.assertTrue(matches(encode_properties({"n": "1".zfill(400)})))
        self.assertFalse(matches(encode_properties({"n": "1".zfill(401)})))

    def test_bad_filters_are_refused_with_the_cause(self):
        for kind, expression, cause in (
            ("SQL92", "n = = 5", "column 5"),
            ("SQL92", "n = 'x", "column 5"),
            ("SQL92", "", "can't be parsed"),
            ("SQL92", "5", "neither true nor false"),
            ("SQL92", "n > 'x'", "only properties and numbers"),
            ("SQL92", "NOT " * 3000 + "ok", "nests"),
            ("TAG", "x" * 20_000, "at most"),
            ("REGEX", "x", "TAG or SQL92"),
        ):
            refusal = as_refusal(self.assertRaises(FilterError, compile_filter, kind, expression))
            self.assertEqual(refusal.code, 23)
            self.assertIn(cause, str(refusal))
