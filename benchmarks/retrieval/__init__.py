"""The accuracy and speed of the default retriever."""
