"""Loading, generating from and saving models and adapters."""
