"""Everything that training adapts besides the weights. This one collection drives save, load and rollback."""

from dataclasses import dataclass, field

from sb3_pg.backends import Backend
from sb3_pg.data.batch import Batch
from sb3_pg.optimization.action_bounds import ActionBoundPenalty
from sb3_pg.optimization.advantage_scale import AdvantageScale
from sb3_pg.optimization.baseline_state import BaselineState
from sb3_pg.optimization.batch_size import BatchSize
from sb3_pg.optimization.critic_buffer import CriticBuffer
from sb3_pg.optimization.decaying_value import DecayingValue
from sb3_pg.optimization.discount import Discount
from sb3_pg.optimization.episode_recorder import EpisodeRecorder
from sb3_pg.optimization.exploration import Exploration
from sb3_pg.optimization.max_norm import MaxNorm
from sb3_pg.optimization.novelty import Novelty
from sb3_pg.optimization.observation_statistics import ObservationStatistics
from sb3_pg.optimization.reward_outliers import RewardOutliers
from sb3_pg.optimization.sample_weights import SampleWeights
from sb3_pg.optimization.state import StateDict, Stateful
from sb3_pg.optimization.tail_value import TailValue

#: As with SB3's replay buffers, a model that is shared should not carry its training data.
UNSAVED_COMPONENTS = ("critic_buffer",)


@dataclass
class Components:
    """Each field is ``Stateful``, or ``None`` if the algorithm has no use for it."""

    #: These three give the values of the model's attributes of the same names, while those are set to ``None``.
    learning_rate: DecayingValue
    gamma: Discount
    ent_coef: Exploration

    advantage_scale: AdvantageScale
    novelty: Novelty
    action_bound_penalty: ActionBoundPenalty | None
    reward_outliers: RewardOutliers = field(default_factory=RewardOutliers)
    observation_statistics: ObservationStatistics = field(default_factory=ObservationStatistics)
    max_norm: MaxNorm | None = None
    batch_size: BatchSize | None = None
    baseline: BaselineState | None = None
    critic_buffer: CriticBuffer | None = None
    tail_value: TailValue | None = None
    episode_recorder: EpisodeRecorder | None = None

    def add_exploration_terms(
        self, sample_weights: SampleWeights, batch: Batch, uses_novelty: bool, uses_bounds: bool
    ) -> None:
        """Add the novelty bonus and the action bound penalty, which are in units of normalized advantages."""
        if uses_novelty and self.ent_coef.rate and self.novelty.is_supported:
            sample_weights.novelty = self.novelty.measure(batch)
            sample_weights.add_bonuses(sample_weights.novelty.bonuses, self.ent_coef.rate)
        if uses_bounds and self.action_bound_penalty is not None:
            costs = self.action_bound_penalty.compute_costs(batch.actions)
            if costs is not None:
                sample_weights.add_bonuses(costs, -self.action_bound_penalty.coefficient)

    def observe_episodes(self, episodes: Batch, backend: Backend, adapts_gamma: bool, adapts_ent_coef: bool) -> None:
        """Adapt the discount and the exploration to whole episodes."""
        if adapts_ent_coef:
            # The running RMS is for the sum over an episode. A2C has no use for it, since its penalty_factor is 0.
            self.ent_coef.update(episodes, self.advantage_scale.running_rms / float(episodes.lengths.mean()))
        if adapts_gamma:
            verdict = self.gamma.test_bias(episodes, backend)
            self.gamma.update(episodes, verdict, self.ent_coef.rate if adapts_ent_coef else 0.0)

    def update(self, batch: Batch, sample_weights: SampleWeights, update_count: int) -> None:
        """Adapt to a batch that has been learned from. ``update_count`` does not include it."""
        if sample_weights.advantage_size is not None:
            self.advantage_scale.update(sample_weights.advantage_size, len(batch.rewards), update_count)
            self.reward_outliers.largest_rewards = sample_weights.largest_rewards
        if sample_weights.novelty is not None:
            self.novelty.update(sample_weights.novelty)
        if self.batch_size is not None:
            self.batch_size.update(batch)
        if self.tail_value is not None and len(batch.last_values):
            self.tail_value.update(batch)

    def state_dict(self) -> StateDict:
        return {name: component.state_dict() for name, component in self._get_components().items()}

    def load_state_dict(self, state: StateDict) -> None:
        """A component that ``state`` has no entry for stays as it is."""
        for name, component in self._get_components().items():
            if name in state:
                component.load_state_dict(state[name])

    def _get_components(self) -> dict[str, Stateful]:
        return {name: component for name, component in vars(self).items() if component is not None}
