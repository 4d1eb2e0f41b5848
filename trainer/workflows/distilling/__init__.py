"""What rondine-distill does around the training loop."""
