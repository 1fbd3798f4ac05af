"""A short run of `edgespec bench`, as one page."""

from pathlib import Path

from edgespec.progress import Progress
from edgespec.report.bandwidth import buffer_mebibytes
from edgespec_app.footprint import check_room, of_folder


def report_page(folder: Path, free: int, prompts: int, tokens: int, progress: Progress) -> str:
    footprint = of_folder(folder)
    model = footprint.needed
    # Beside its model, the benchmark holds a second copy to time loading, then a buffer to read.
    check_room("The report", model + max(model, buffer_mebibytes() << 20), free)

    # Imported late, so that the app starts sooner.
    from edgespec.loading import Loading
    from edgespec.report.bench.benchmark import Plan, run_benchmark
    from edgespec.report.render.page import render_page

    loading = Loading(str(folder), backend="native", context=footprint.context)
    plan = Plan(loading, limit=prompts, max_tokens=tokens)
    return render_page(run_benchmark(plan, progress))
