"""int8 files: static QDQ, dynamic quantization and the QOperator forms."""
