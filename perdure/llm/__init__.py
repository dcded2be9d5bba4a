"""One interface over the providers' SDKs. They are slow to import, so nothing here loads one before a call."""
