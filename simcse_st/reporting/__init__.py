"""The self-contained HTML report on a model, and the plots of reports, model cards and sweeps."""
