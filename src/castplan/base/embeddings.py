"""The names by which an embedder's parts are known."""

EMBEDDING = "sentence_embedding"
TOKEN_STATES = ("last_hidden_state", "token_embeddings")  # Their names in transformers and in sentence-transformers.
POOLING = "sentence_pooling"  # The child that makes the one of the other, in a model that was loaded by name.
