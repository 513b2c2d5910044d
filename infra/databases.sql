-- One database and one role each for the gallery, MLflow and Prefect. No role can connect to another's database.
\getenv gallery GALLERY_DB_PASSWORD
\getenv mlflow MLFLOW_DB_PASSWORD
\getenv prefect PREFECT_DB_PASSWORD
CREATE ROLE gallery LOGIN PASSWORD :'gallery';
CREATE ROLE mlflow LOGIN PASSWORD :'mlflow';
CREATE ROLE prefect LOGIN PASSWORD :'prefect';
CREATE DATABASE gallery OWNER gallery;
CREATE DATABASE mlflow OWNER mlflow;
CREATE DATABASE prefect OWNER prefect;
REVOKE ALL ON DATABASE gallery, mlflow, prefect FROM PUBLIC;
