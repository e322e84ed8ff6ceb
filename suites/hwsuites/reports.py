"""The suites' reports, in the order in which their findings are listed. None imports torch."""

from hwsuites.convergence import report as training
from hwsuites.convergence.report import screening, steps
from hwsuites.embedding import report as embedding
from hwsuites.gemm import report as gemm
from hwsuites.gpus import health, published, published_peaks
from hwsuites.hardware.report import ceilings, costs, memory, precisions, tensor_cores, vendor
from hwsuites.optimizer import report as optimizer
from hwsuites.studies import bias_correction_report, newton_schulz_report, sharding_report

REPORTS = [
    ceilings.REPORT,
    memory.REPORT,
    precisions.REPORT,
    costs.REPORT,
    gemm.REPORT,
    published.REPORT,
    tensor_cores.REPORT,
    published_peaks.REPORT,
    vendor.REPORT,
    health.REPORT,
    screening.REPORT,
    training.REPORT,
    bias_correction_report.REPORT,
    newton_schulz_report.REPORT,
    embedding.REPORT,
    optimizer.REPORT,
    sharding_report.REPORT,
    steps.REPORT,
]
