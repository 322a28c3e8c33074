"""The Linux ABI. All ctypes code lives here, and it knows nothing of grants or receipts."""
