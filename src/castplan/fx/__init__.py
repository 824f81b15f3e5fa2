"""The torch graph that frontends and formats share: its nodes, its passes and the module that runs it."""
