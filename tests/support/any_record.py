"""Makes records from their JSON Schema, with a liking for the edges of what it allows."""

from datetime import timedelta

from gpuvigil.schemas.metrics import METRICS

INTEGERS = [0, 1, 2, 7, 48, 79, 154, -1, 2**31 - 1, 2**32, 2**63 - 1, -(2**63), 2**63, 2**64]
NUMBERS = [0, 0.0, 1, 0.5, 97, 100, 1980, 4e10, -1, 5e-324, 1e-300, 1e17, 1e308, -1e308, 2**64]
TEXTS = ["", "a", "b", "7", "lost", "xid", "sxid", "off_bus", "gsp_timeout", "stalled", "0000:3b:00.0", "NVIDIA H100"]
TEXTS += ["570.86.15", "\x00", "'; --", "{0}", "%s", "😀" * 60, "x" * 255, "9" * 200, "²", "a~0a1b2c3d"]
TIMES = ["1970-01-01T00:00:00Z", "2000-01-01T00:00:00+14:00", "2099-12-31T23:59:59Z"]


class AnyRecord:
    def __init__(self, chance, now):
        self._chance, self.now = chance, now

    def of(self, model):
        schema = model.model_json_schema()
        self._definitions = schema.get("$defs", {})
        return self._value(schema)

    def readings(self, gpus):
        chance = self._chance
        names = chance.sample(sorted(METRICS), chance.randrange(len(METRICS)))
        return {name: [chance.choice([None, *NUMBERS]) for _ in range(gpus)] for name in names}

    def _value(self, schema):
        choose = self._chance.choice
        if "$ref" in schema:
            return self._value(self._definitions[schema["$ref"].rpartition("/")[2]])
        if "const" in schema or "enum" in schema:
            return choose(schema.get("enum") or [schema["const"]])
        if "anyOf" in schema:
            return self._value(choose(schema["anyOf"]))
        match schema["type"]:
            case "object":
                return self._object(schema)
            case "array":
                return [self._value(schema["items"]) for _ in range(schema.get("minItems", 0) + choose([0, 1, 1, 3]))]
            case "integer" | "number":
                return choose(_within(schema, INTEGERS if schema["type"] == "integer" else NUMBERS))
            case "string" if schema.get("format") == "date-time":
                near = self.now + timedelta(seconds=choose([0, 0, -1, -3600, 60]))
                return choose([*TIMES, *[near.isoformat()] * 9])
            case "string":
                return choose([each for each in TEXTS if len(each) >= schema.get("minLength", 0)])
            case "boolean":
                return choose([True, False])
        return None

    def _object(self, schema):
        if "properties" not in schema:
            keys = self._chance.sample([*TEXTS[1:], "rack"], 2)
            return {key: self._value(schema["additionalProperties"]) for key in keys}
        return {
            name: self._value(each)
            for name, each in schema["properties"].items()
            if name != "schema_version"
            and (name in ("type", *schema.get("required", ())) or self._chance.random() < 0.7)
        }


def _within(schema, values):
    inf = float("inf")
    values = [*values, *(schema[name] for name in ("minimum", "maximum") if name in schema)]
    return [
        each
        for each in values
        if schema.get("minimum", -inf) <= each <= schema.get("maximum", inf)
        and schema.get("exclusiveMinimum", -inf) < each < schema.get("exclusiveMaximum", inf)
    ]
