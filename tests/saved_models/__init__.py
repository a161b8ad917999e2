"""Files that released versions wrote, with what those versions did next. They are never made again.

Format 2's next updates leave out that release's change of the observation scaling, which altered the policy.
"""


class HalfwayMean:
    """A user's baseline with state, which some of the files hold."""

    def __init__(self):
        self.value = 0.0

    def predict(self, observations):
        return [self.value] * len(observations)

    def fit(self, observations, returns):
        self.value = (self.value + float(returns.mean())) / 2
