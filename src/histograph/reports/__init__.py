"""Pictures and tables made from result records. A writer's path comes from an `OutputFolder`, which makes it atomic."""
