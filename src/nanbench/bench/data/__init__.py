"""From a prepared corpus to a model's tensors: units, frame labels, batches and noise."""
