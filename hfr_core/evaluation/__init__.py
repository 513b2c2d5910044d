"""From protocols to scores, and from scores to metrics, model selection and reports."""
