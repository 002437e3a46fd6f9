"""Whether a region offers a VM size and the subscription has quota for it, and which size would work."""

from __future__ import annotations

import re
from dataclasses import dataclass

from amldask.backends.azure.arm import Arm, Json, unless, visible

#: The series that Azure has retired, or closed to new subscriptions and to more quota.
CLOSED = re.compile(
    r"(?i)standard_(F\d+s?(_v2)?|DS?\d+(-\d+)?s?(_v[23])?(_promo)?|E\d+(-\d+)?i?s?_v3|A\d+m?_v2|B\d+[lm]*s"
    r"|L\d+s_v2|NC\d+r?(s_v[23])?(_promo)?)"
)


def has_gpu(size: str) -> bool:
    return size.lower().startswith("standard_n")


@dataclass
class Region:
    name: str
    #: By name in lower case.
    sizes: dict[str, Json]
    #: The cores that are allowed and those in use, by the plain name of the quota.
    quotas: dict[str, tuple[int, int]]
    #: The plain names of those that are listed with no limit.
    unlimited: set[str]

    @classmethod
    def read(cls, arm: Arm, subscription: str, name: str) -> Region | None:
        """None if Azure does not show them."""
        scope = f"/subscriptions/{subscription}/providers/Microsoft.MachineLearningServices/locations/{name}"

        def listed(collection: str) -> list[Json] | None:
            # A new subscription answers 409 until a deployment has registered the provider.
            return unless(409, lambda: visible(lambda: arm.items(scope, collection)))

        sizes, usages = listed("vmSizes"), listed("usages")
        if not sizes or usages is None:
            return None
        quotas = {
            _plain(each["name"]["value"]): (each["limit"], each.get("currentValue") or 0)
            for each in usages
            # A family's row for low priority has the same name as its dedicated one.
            if each.get("limit", -1) >= 0 and not re.search("(?i)family/lowpriority", each.get("type") or "")
        }
        unlimited = {_plain(usage["name"]["value"]) for usage in usages if usage.get("limit", -1) < 0}
        return cls(name, {size["name"].lower(): size for size in sizes}, quotas, unlimited)

    def _quotas_of(self, size: Json, tier: str) -> list[str]:
        names = (
            ["totallowprioritycores"]
            if tier == "LowPriority"
            else [_plain(size["family"]), "totaldedicatedcores"]
        )
        return [name for name in names if name in self.quotas]

    def room(self, size: str, tier: str, now: bool = False) -> int | None:
        """How many such machines the quota allows, `now` or with nothing else on. None if unlimited."""
        found = self.sizes[size.lower()]
        rows = [self.quotas[name] for name in self._quotas_of(found, tier)]
        return min((max(0, limit - used * now) // found["vCPUs"] for limit, used in rows), default=None)

    def take(self, size: str) -> None:
        """Sets aside the cores of a machine that is always on."""
        found = self.sizes[size.lower()]
        for name in self._quotas_of(found, "Dedicated"):
            limit, used = self.quotas[name]
            self.quotas[name] = limit - found["vCPUs"], used

    def problem(self, size: str, tier: str, now: bool = False) -> str | None:
        """Why not even one such machine can be had, and what can."""
        if size.lower() not in self.sizes:
            cause = f"Azure ML offers no {size} in {self.name}."
        elif self.room(size, tier, now) == 0:
            family = "low-priority cores" if tier == "LowPriority" else self.sizes[size.lower()]["family"]
            more = (
                "That series is closed to more quota."
                if CLOSED.fullmatch(size)
                else "Request it in the studio."
            )
            cause = f"The subscription has no quota left for one {size} ({family}) in {self.name}. {more}"
        else:
            return None
        other = self._nearest(size, tier, now)
        if other and CLOSED.fullmatch(other):
            return f"{cause} {other} would work, though that series is closed to more quota."
        return f"{cause} {other} would work." if other else f"{cause} No size of that kind has quota there."

    def lists_quota(self, size: str, tier: str) -> bool:
        """Whether the size's own quota has a row. Azure does not say what it means if it has none."""
        own = "totallowprioritycores" if tier == "LowPriority" else _plain(self.sizes[size.lower()]["family"])
        return own in self.quotas or own in self.unlimited

    def _nearest(self, size: str, tier: str, now: bool) -> str | None:
        """A size that has quota: if possible a current one, with a local disk, which workers spill to."""
        digits = re.search(r"\d{1,4}", size)
        cores = int(digits[0]) if digits else 4

        def distance(other: Json) -> tuple[bool, bool, int, str]:
            is_closed = bool(CLOSED.fullmatch(other["name"]))
            return (
                is_closed,
                other.get("maxResourceVolumeMB") == 0,
                abs(other["vCPUs"] - cores),
                other["name"],
            )

        kind = "ComputeInstance" if now else "AmlCompute"
        usable = [
            each
            for each in self.sizes.values()
            if has_gpu(each["name"]) == has_gpu(size)
            and not (has_gpu(size) and CLOSED.fullmatch(each["name"]))  # Those have been retired.
            and self.lists_quota(each["name"], tier)
            and kind in (each.get("supportedComputeTypes") or [kind])
            and self.room(each["name"], tier, now) != 0
        ]
        return min(usable, key=distance)["name"] if usable else None


def _plain(family: str) -> str:
    """Azure spells families both `standard NCASv3_T4 Family` and `standardFSv2Family`."""
    return re.sub(r"[\s_]", "", family).lower()
