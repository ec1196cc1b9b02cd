"""The names of the files in a run's directory. docs/runs.md describes each."""

CONFIG = "config.json"
ADAPTER = "adapter.safetensors"
PROBE = "probe.safetensors"
ABMIL = "abmil.safetensors"
TRAINING_RECORD = "trained_on.json"
LOG = "log.jsonl"
PREDICTIONS = "predictions.csv"
METRICS = "metrics.json"  # written last, so it marks a finished run
CHECKPOINT = "checkpoint.pt"
RUN_FILES = (CONFIG, ADAPTER, PROBE, ABMIL, TRAINING_RECORD, LOG, PREDICTIONS, METRICS, CHECKPOINT)
SOURCE_PREDICTIONS = "source_predictions.csv"
LABEL_CANDIDATES = "label_candidates.csv"  # users fill it in, so an edited one is not in the way
SLIDE_HASHES = "slide_hashes.json"

FROZEN_PREFIX = "frozen/"  # of the frozen encoder's ABMIL, beside an adapted one
CHECKPOINTS = (CHECKPOINT, FROZEN_PREFIX + CHECKPOINT)
SIMULATED_PREFIX = "simulated/"  # of the demo's input files
RECORD_PATTERN = "records/*_" + "[0-9a-f]" * 10 + ".json"  # a glob for a study's records
