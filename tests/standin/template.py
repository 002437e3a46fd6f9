"""Evaluates compiled ARM templates: as much of the language as ours and amlhpc's use."""

import base64
import functools
import ipaddress
import json
import re

from amldask.deploy.grants import guid
from amldask.deploy.names import unique_string
from amldask.deploy.parameters import check_type
from amldask.errors import AmlDaskError
from tests.standin.server import TENANT, Refusal

TOKEN = re.compile(r"\s*('(?:[^']|'')*'|-?\d+|[\w$#]+|\S)")


class Runtime(Exception):
    """A what-if met a value that only a deployment can know."""


def invalid(message):
    return Refusal(400, "InvalidTemplate", message)


@functools.cache
def parse(text):
    """("value", v), ("call", name, arguments) or ("index", of, key)."""
    tokens = [*TOKEN.findall(text), None][::-1]

    def expression():
        token = tokens.pop()
        if token[0] == "'":
            return "value", token[1:-1].replace("''", "'")
        if token.lstrip("-").isdigit():
            return "value", int(token)
        if tokens[-1] == ".":
            token += tokens.pop() + tokens.pop()
        arguments = []
        while tokens.pop() != ")":
            if tokens[-1] != ")":
                arguments.append(expression())
        node = "call", token, arguments
        while tokens[-1] in (".", "["):
            if tokens.pop() == ".":
                node = "index", node, ("value", tokens.pop())
            else:
                node = "index", node, expression()
                tokens.pop()
        return node

    return expression()


def union(first, *others):
    if isinstance(first, list):
        every = first + [item for other in others for item in other]
        return [item for index, item in enumerate(every) if item not in every[:index]]
    merged = dict(first)
    for key, value in (item for other in others for item in other.items()):
        nested = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = union(merged[key], value) if nested else value
    return merged


def cidr(text):
    prefix = ipaddress.ip_network(text, strict=False)
    return {"network": str(prefix.network_address), "cidr": prefix.prefixlen}


def resource_path(kind, *names):
    provider, *kinds = kind.split("/")
    return f"/providers/{provider}" + "".join(f"/{k}/{n}" for k, n in zip(kinds, names, strict=True))


FUNCTIONS = {
    "add": lambda a, b: a + b,
    "and": lambda *values: all(values),
    "base64": lambda text: base64.b64encode(text.encode()).decode(),
    "coalesce": lambda *values: next((value for value in values if value is not None), None),
    "concat": lambda *values: functools.reduce(lambda a, b: a + b, values),
    "contains": lambda container, item: item in container,
    "createArray": lambda *values: list(values),
    "createObject": lambda *values: dict(zip(values[::2], values[1::2], strict=True)),
    "empty": lambda value: value is None or len(value) == 0,
    "environment": lambda: {"name": "AzureCloud"},
    "equals": lambda a, b: a == b,
    "false": lambda: False,
    "filter": lambda values, keep: list(filter(keep, values)),
    "first": lambda values: values[0],
    "flatten": lambda lists: [item for each in lists for item in each],
    "format": lambda text, *values: text.format(*values),
    "greater": lambda a, b: a > b,
    "guid": guid,
    "int": int,
    "intersection": lambda first, second: [item for item in first if item in second],
    "items": lambda table: [{"key": key, "value": table[key]} for key in sorted(table)],
    "join": lambda values, separator: separator.join(values),
    "json": json.loads,
    "last": lambda values: values[-1],
    "length": len,
    "less": lambda a, b: a < b,
    "lessOrEquals": lambda a, b: a <= b,
    "map": lambda values, change: list(map(change, values)),
    "not": lambda value: not value,
    "null": lambda: None,
    "or": lambda *values: any(values),
    "parseCidr": cidr,
    "replace": str.replace,
    "shallowMerge": lambda tables: {key: item for table in tables for key, item in table.items()},
    "startsWith": lambda text, start: text.lower().startswith(start.lower()),
    "split": str.split,
    "string": lambda value: value if isinstance(value, str) else json.dumps(value, separators=(",", ":")),
    "substring": lambda text, start, length: text[start : start + length],
    "take": lambda values, count: values[:count],
    "toObject": lambda values, key, value: {key(item): value(item) for item in values},
    "toLower": str.lower,
    "true": lambda: True,
    "tryGet": lambda value, *keys: functools.reduce(lambda at, key: (at or {}).get(key), keys, value),
    "union": union,
    "uniqueString": unique_string,
}


class Template:
    """One template with its parameters. `read(id)` gives a resource, or a deployment with its outputs."""

    def __init__(self, properties, name, group, read):
        self.document, self.name, self.group, self.read = properties["template"], name, group, read
        self.subscription = group["id"].split("/")[2]
        declared = self.document.get("parameters", {})
        self.parameters = {key: each["value"] for key, each in properties.get("parameters", {}).items()}
        for key, each in declared.items():
            if self.parameters.get(key) is None:
                self.parameters[key] = self.value(each.get("defaultValue"))
        try:
            kind = {"type": "object", "properties": declared, "additionalProperties": False}
            check_type(self.parameters, kind, self.document)
        except AmlDaskError as error:
            raise invalid(str(error)) from None
        #: The IDs of resources that could not be written.
        self.failed = set()
        self.variables = {}
        for key in self.document.get("variables", {}):
            self.variable(key)
        listed = self.document["resources"]
        #: Each resource, copies apart, as (symbolic name, definition, what its expressions see).
        self.instances = []
        for symbol, definition in listed.items() if isinstance(listed, dict) else enumerate(listed):
            if "copy" in definition:
                count = self.value(definition["copy"]["count"])
                self.instances += [(f"{symbol}[{i}]", definition, {"copy": {None: i}}) for i in range(count)]
            else:
                self.instances.append((str(symbol), definition, {}))

    def variable(self, key):
        if key not in self.variables:
            self.variables[key] = self.value(self.document["variables"][key])
        return self.variables[key]

    def id_of(self, definition, local):
        scope = self.group["id"]
        if "resourceGroup" in definition:
            subscription = self.value(definition.get("subscriptionId", self.subscription), local)
            group = self.value(definition["resourceGroup"], local)
            scope = f"/subscriptions/{subscription}/resourceGroups/{group}"
        if "scope" in definition:
            named = self.value(definition["scope"], local)
            scope = named if named.startswith("/") else f"{scope}/providers/{named}"
        return scope + resource_path(definition["type"], *self.value(definition["name"], local).split("/"))

    def ordered(self):
        """The resources to deploy. The last that is ready goes first, to expose a missing dependency.

        What depends on a resource in `failed` is passed over, and the rest goes on.
        """
        waiting, blocked = [], set()
        for symbol, definition, local in self.instances:
            target = self.id_of(definition, local)
            names = {symbol, symbol.partition("[")[0], definition.get("copy", {}).get("name"), target}
            waiting.append(
                (names, set(self.value(definition.get("dependsOn", []), local)), target, definition, local)
            )
        while waiting:
            unfinished = set().union(*(names for names, *_ in waiting))
            instance = next(each for each in reversed(waiting) if not each[1] & unfinished)
            waiting.remove(instance)
            names, needs, target, definition, local = instance
            wanted = not definition.get("existing") and self.value(definition.get("condition", True), local)
            if wanted and not needs & blocked:
                yield target, definition, local
            if wanted and (needs & blocked or target in self.failed):
                blocked |= names

    def body(self, definition, local):
        skipped = (
            "type",
            "apiVersion",
            "name",
            "scope",
            "condition",
            "copy",
            "dependsOn",
            "resourceGroup",
            "subscriptionId",
        )
        return self.value({key: each for key, each in definition.items() if key not in skipped}, local)

    def outputs(self):
        listed = self.document.get("outputs", {}).items()
        return {
            key: {"value": self.loop(each["copy"], None, {}) if "copy" in each else self.value(each["value"])}
            for key, each in listed
        }

    def loop(self, copy, name, local):
        indexes = [local.get("copy", {}) | {name: i} for i in range(self.value(copy["count"], local))]
        return [self.value(copy["input"], local | {"copy": each}) for each in indexes]

    def value(self, value, local=None):
        local = local or {}
        if isinstance(value, list):
            return [self.value(item, local) for item in value]
        if isinstance(value, dict):
            found = {copy["name"]: self.loop(copy, copy["name"], local) for copy in value.get("copy", [])}
            for key, item in value.items():
                if key != "copy":
                    found[self.value(key, local)] = item if key == "template" else self.value(item, local)
            return found
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            try:
                return self.evaluate(parse(value[1:-1]), local)
            except (LookupError, TypeError, ValueError) as error:
                raise invalid(f"Cannot evaluate {value[:200]}: {error!r}") from None
        return value

    def evaluate(self, node, local):
        if node[0] == "value":
            return node[1]
        if node[0] == "index":
            return self.evaluate(node[1], local)[self.evaluate(node[2], local)]
        _, name, nodes = node
        if name == "if":
            return self.evaluate(nodes[1] if self.evaluate(nodes[0], local) else nodes[2], local)
        if name == "lambda":
            return lambda item: self.evaluate(nodes[1], local | {("lambda", nodes[0][1]): item})
        arguments = [self.evaluate(each, local) for each in nodes]
        if "." in name:
            return self.call(name, arguments)
        if name in ("variables", "reference") and "arguments" in local:
            raise invalid(f"A user-defined function may not call {name}.")
        own = {
            "parameters": lambda key: local.get("arguments", self.parameters)[key],
            "variables": self.variable,
            "lambdaVariables": lambda key: local["lambda", key],
            "copyIndex": lambda loop=None: local["copy"][loop],
            "deployment": lambda: {"name": self.name},
            "resourceGroup": lambda: self.group,
            "subscription": lambda: {"subscriptionId": self.subscription, "tenantId": TENANT},
            "resourceId": self.resource_id,
            "subscriptionResourceId": lambda *parts: (
                f"/subscriptions/{self.subscription}{resource_path(*parts)}"
            ),
            "reference": self.reference,
        }
        return (own.get(name) or FUNCTIONS[name])(*arguments)

    def resource_id(self, *parts):
        at = next(index for index, part in enumerate(parts) if "/" in part)
        subscription, group = [self.subscription, self.group["name"]][: 2 - at] + list(parts[:at])
        return f"/subscriptions/{subscription}/resourceGroups/{group}{resource_path(*parts[at:])}"

    def call(self, name, arguments):
        space, member = name.split(".")
        function = next(each for each in self.document["functions"] if each["namespace"] == space)["members"][
            member
        ]
        names = [each["name"] for each in function["parameters"]]
        return self.value(
            function["output"]["value"], {"arguments": dict(zip(names, arguments, strict=True))}
        )

    def reference(self, target, version=None, full=None):
        if not target.startswith("/"):
            [target] = [self.id_of(*rest) for symbol, *rest in self.instances if symbol == target]
        resource = self.read(target)
        return resource if full else resource["properties"]
