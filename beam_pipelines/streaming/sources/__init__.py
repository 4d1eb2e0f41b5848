"""Where a stream's posts come from: a folder, a Jetstream or Pub/Sub."""
