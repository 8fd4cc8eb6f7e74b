from tests.deployments.servers import run_schemathesis


def test_schemathesis_passes_with_every_check(server, tmp_path):
    run_schemathesis(server, tmp_path, route_count=13)


def test_openapi_schemas_are_narrowed_to_the_model(server, model):
    schemas = server.client.get("/openapi.json").json()["components"]["schemas"]
    query, rating = schemas["RecommendRequest"]["properties"], schemas["Rating"]["properties"]
    criteria = list(model.describe()["criteria"])
    assert list(query["weights"]["properties"]) == list(rating["criteria"]["properties"]) == criteria
    assert list(query["filter"]["properties"]) == ["name", "city", "price"]
    assert (rating["overall"]["minimum"], rating["overall"]["maximum"]) == (1, 5)
