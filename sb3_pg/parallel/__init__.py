"""The env loop in other processes and on copies of the env."""

from sb3_pg.parallel.episode_runner import EpisodeRunner, isolate_global_state

__all__ = ["EpisodeRunner", "isolate_global_state"]
