"""Handling a request from start to finish in one replica."""

from deployments.serve import work
from deployments.serve.errors import HTTPError, to_http_error
from deployments.serve.messages import Reroute, SerializedRecommendations
from deployments.serve.routes import Route
from deployments.serve.serialization import RecommendationSerializer
from engine.bundle.contents import Bundle
from engine.core.errors import InputError
from engine.inference.query import Query, Rating, SimilarQuery
from engine.inference.recommender import Recommender

HandlerResult = SerializedRecommendations | bytes | HTTPError | Reroute


class RequestHandler:
    """The model of one release, warmed up so that no request waits for an import or JIT compilation."""

    def __init__(self, bundle: Bundle) -> None:
        self.model = Recommender(bundle)
        self.serializer = RecommendationSerializer(bundle, self.model.filters)
        item = bundle.items.names[0]
        ratings = [Rating(item=item, overall=scale.high) for scale in bundle.schema.scales[:1]]
        plan = self.model.criteria_stage.plan_query(Query(events=[item], ratings=ratings, explain=True))
        for plans in ([plan], [plan, plan]):  # a batch of one user takes a different code path
            self.serializer.serialize_batch(self.model.run_stages(plans))
        self.model.find_similar(SimilarQuery(item=item))

    def handle_request(self, route: Route, body: bytes, reroute_heavy: bool = False) -> HandlerResult:
        """Compute one response.

        Args:
            route: the requested route.
            body: the request as JSON.
            reroute_heavy: return `Reroute.HEAVY` if the request is heavy.

        Returns:
            The response, or an HTTPError, which is not raised because Serve would log it.
        """
        model, bundle = self.model, self.model.bundle
        try:
            request = route.parse_request(body)
            if route.query_handler:
                estimate_work = route.work_estimator
                if reroute_heavy and estimate_work and work.is_heavy(bundle, estimate_work(bundle, request)):
                    return Reroute.HEAVY
                return route.encode_response(
                    route.query_handler(model, request) | {"version": bundle.version}
                )
            plan = model.criteria_stage.plan_query(request)
        except InputError as error:
            return to_http_error(error)
        if reroute_heavy and work.is_heavy(bundle, work.estimate_recommend(model, plan)):
            return Reroute.HEAVY
        return self.serializer.serialize_batch(model.run_stages([plan]))[0]
