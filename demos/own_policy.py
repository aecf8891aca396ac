"""A policy of your own, in replay. `hetsched.Runtime(policy=LongestFirst)` would run it live."""

import hetsched
from hetsched.replay import replay


class LongestFirst(hetsched.Policy):
    """A free device takes the longest job that is at most twice as slow there as anywhere."""

    def choose(self, free):
        for device in free:
            suitable = [
                group
                for group in self.groups
                if group.seconds.get(device.id, float("inf")) <= 2 * group.seconds[group.best]
            ]
            if suitable:
                longest = max(suitable, key=lambda group: group.seconds[device.id])
                return hetsched.Choice(longest.first, device, "the longest job that suits it")
        return None


if __name__ == "__main__":
    for result in replay(policies=[LongestFirst, "throughput"], oracle=True).policies:
        print(f"{result.policy}: {result.ratio_to_bound:.2f} times the lower bound")
