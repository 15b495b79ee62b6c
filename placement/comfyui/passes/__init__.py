"""The passes that a model can be asked to make, and the working memory of each."""
