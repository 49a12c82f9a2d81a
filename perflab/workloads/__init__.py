"""The code under investigation. Only `stft.magnitude` and `mel.log_mel` are public."""
