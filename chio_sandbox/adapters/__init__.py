"""Sessions in the shape that other harnesses expect. Each module needs its harness, and uses only our public API."""
