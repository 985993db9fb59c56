"""Every chart of a run, as data. A chart with no layers has only a caption, which gives the reason."""

from lensloop.orchestrator.plotting.chart import Chart
from lensloop.orchestrator.views.charts import checks, convergence, posterior, training, workers
from lensloop.orchestrator.views.model.parameters import Pair
from lensloop.orchestrator.views.model.run import RunViewModel


def build_static_charts(view: RunViewModel, index: int, pair: Pair) -> dict[str, list[Chart]]:
    """Build, by section, the charts that are fixed once a round is stored. A blind store has fewer.

    Args:
        view: The run.
        index: The round's index. A round without a current fit has no charts.
        pair: The parameters to plot.
    """
    if index not in view.fits:
        return {}
    sections = {
        "posterior": [],
        "convergence": [convergence.build_error_chart(view, index)],
        "checks": [
            checks.build_coverage_chart(view, index),
            checks.build_rank_chart(view, index),
            *checks.build_prediction_charts(view, index),
        ],
        "training": [
            training.build_loss_chart(view, index),
            training.build_weight_chart(view, index),
            training.build_trial_chart(view, index),
        ],
    }
    if not view.reader.is_blind:
        names = dict.fromkeys([*pair, *{"s_8"} & set(view.parameters.names)])
        sections["posterior"].append(posterior.build_posterior_chart(view, index, pair))
        sections["convergence"] += [convergence.build_history_chart(view, index, name) for name in names]
    return sections


def build_live_charts(view: RunViewModel, index: int, pair: Pair) -> dict[str, list[Chart]]:
    """Build, by section, the charts that change as simulations start and end.

    Args:
        view: The run.
        index: The round's index.
        pair: The parameters to plot.
    """
    acquisition = [] if view.reader.is_blind else [posterior.build_acquisition_chart(view, index, pair)]
    return {"posterior": acquisition, "workers": [workers.build_timeline_chart(view)]}
