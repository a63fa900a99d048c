"""The figures that a run logs.

stability        In every round: the stability gap between S and S′, and consensus.
evaluator        At evaluated rounds: gathers the figures of the next five.
objectives       The objective and a problem's own metrics, on S and on test rows.
auc              The AUC of a problem's scores.
outputs          How far the twins' losses and scores differ on test rows.
risks            The risks, their generalization gaps and weak stability, by closed forms.
estimated_risks  The same for any problem, by the searches in `solver`.
intervals        95% intervals, with the part that shared rows add from `contributions`.
batch_values     The loss and the metrics of whole batches, for `objectives`.
row_values       The loss of single rows, for `outputs` and `contributions`.
call_sizes       How many rows and models share a call in those two, and in `auc`.
bounds           The proved bounds that cover a run.
divergence       Whether a run has diverged.
rounding         Whether a stability gap is mostly rounding error.
replacements     The rows in which S′ differs from S. `extreme` searches for the worst ones.
"""
