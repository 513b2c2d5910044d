"""Jobs that combine the library's stages with Prefect, Ray and MLflow."""
