"""The predict, recommend, rank, similar and drivers commands."""

import logging
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from deployments.cli.options import (
    Address,
    OutFile,
    Text,
    Texts,
    VersionPath,
    parse_named_numbers,
    split_values,
)
from engine.core.errors import InputError

if TYPE_CHECKING:
    from engine.inference.recommender import Recommender

log = logging.getLogger("multicrit")

User = Annotated[Text, Option(metavar="ID", help="The user; by default, a cold-start user.")]
Ratings = Annotated[Text, Option(metavar="FILE", help="Ratings to add to the user's history.")]
Events = Annotated[Text, Option(metavar="FILE", help="Events to add to the user's history.")]
Filters = Annotated[
    Texts, Option("--filter", metavar="TEST", help="city=Rome,Paris or city!=Oslo or price<=150 or tags~spa.")
]
Weights = Annotated[
    Texts, Option("--weight", metavar="CRITERION=W", help="1 is the default; 2 counts double.")
]
Minimums = Annotated[Texts, Option("--min", metavar="CRITERION=R", help="The minimum predicted rating.")]
Boosts = Annotated[Texts, Option("--boost", metavar="ID=FACTOR", help="Multiply an item's score.")]
MaxPer = Annotated[Texts, Option(metavar="COLUMN=N", help="At most N items per value of a column.")]
RankBy = Annotated[str, Option(metavar="match|rating|pareto", help="The sort order.")]
Fill = Annotated[bool, Option("--fill", help="Reach k with items that fail a filter.")]
Explain = Annotated[bool, Option("--explain", help="Add the reasons for each item.")]


def predict(
    bundle: VersionPath,
    pairs: Annotated[
        str, Argument(metavar="PAIRS", help="A file with a user, an item and perhaps a date in each row.")
    ],
    out: OutFile = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add the probability of each rating.")
    ] = False,
    given_criteria: Annotated[
        bool, Option("--given-criteria", help="Take the file's criteria as known, and predict from them.")
    ] = False,
) -> None:
    """Predict the overall rating and each criterion for pairs of users and items."""
    from deployments.cli.display import write_results
    from engine.inference.formatting import to_table
    from engine.inference.predict import predict_ratings
    from engine.inference.recommender import Recommender

    model = Recommender.load(bundle)
    columns = predict_ratings(model.bundle, model.read_pairs(pairs, given_criteria), probabilities)
    write_results([to_table(columns)], out, model.bundle)


def recommend(
    bundle: VersionPath,
    user: User = None,
    ratings: Ratings = None,
    events: Events = None,
    all_users: Annotated[bool, Option("--all", help="Recommend for every known user.")] = False,
    k: Annotated[int, Option("-k", help="Recommendations per user.")] = 10,
    out: OutFile = None,
    filters: Filters = None,
    only: Annotated[Texts, Option(metavar="IDS", help="Choose among these items.")] = None,
    exclude: Annotated[Texts, Option(metavar="IDS", help="Leave out these items.")] = None,
    include_rated: Annotated[
        bool, Option("--include-rated", help="Allow items that the user rated.")
    ] = False,
    weights: Weights = None,
    minimums: Minimums = None,
    boosts: Boosts = None,
    max_per: MaxPer = None,
    rank_by: RankBy = "match",
    fill: Fill = False,
    explain: Explain = False,
    workers: Annotated[int | None, Option(min=1, help="For --all: use this many Ray workers.")] = None,
    address: Address = None,
) -> None:
    """Recommend items for a known user, a cold-start user, or all users."""
    if all_users and (user is not None or ratings is not None or events is not None):
        raise InputError(
            "--all recommends for every known user, so it takes no --user, --ratings or --events."
        )
    from deployments.cli.display import write_results
    from engine.inference.formatting import to_table
    from engine.inference.query import Query, parse_request
    from engine.inference.recommender import Recommender
    from engine.workflows.batch_recommendations import recommend_on_ray, recommend_user_range
    from engine.workflows.cluster import is_ray_requested, open_ray_session

    model = Recommender.load(bundle)
    fields = _parse_query_fields(model, ratings, events, filters, weights, minimums, boosts, max_per)
    fields |= {"user": user, "k": k, "rank_by": rank_by, "fill": fill, "explain": explain}
    fields |= {"only": None if only is None else split_values(only), "exclude": split_values(exclude)}
    query = parse_request(Query, fields | {"include_rated": include_rated})
    if not all_users:
        write_results(map(to_table, model.recommend_in_batches(query, [query.user])), out, model.bundle)
    elif is_ray_requested(workers, address):
        with open_ray_session(address):
            write_results(recommend_on_ray(model, query, workers), out, model.bundle)
    else:
        write_results(recommend_user_range(model, query, 0, len(model.bundle.users)), out, model.bundle)


def rank(
    bundle: VersionPath,
    items: Annotated[list[str], Option(metavar="IDS", help="The items to order, with commas between them.")],
    user: User = None,
    ratings: Ratings = None,
    events: Events = None,
    k: Annotated[int | None, Option("-k", help="Keep only the best k.")] = None,
    out: OutFile = None,
    filters: Filters = None,
    weights: Weights = None,
    minimums: Minimums = None,
    boosts: Boosts = None,
    max_per: MaxPer = None,
    rank_by: RankBy = "match",
    fill: Fill = False,
    explain: Explain = False,
) -> None:
    """Rank the given items for a user, including rated and unknown ones."""
    from deployments.cli.display import write_results
    from engine.inference.formatting import to_table
    from engine.inference.query import RankQuery, parse_request
    from engine.inference.recommender import Recommender

    model = Recommender.load(bundle)
    fields = _parse_query_fields(model, ratings, events, filters, weights, minimums, boosts, max_per)
    fields |= {
        "user": user,
        "items": split_values(items),
        "rank_by": rank_by,
        "fill": fill,
        "explain": explain,
    }
    query = parse_request(RankQuery, fields if k is None else fields | {"k": k})
    write_results(map(to_table, model.recommend_in_batches(query, [query.user])), out, model.bundle)


def _parse_query_fields(
    model: Recommender,
    ratings: Text,
    events: Text,
    filters: Texts,
    weights: Texts,
    minimums: Texts,
    boosts: Texts,
    max_per: Texts,
) -> dict[str, Any]:
    """Those fields of a query whose options name a file or need parsing."""
    from engine.inference.inputs import read_events, read_ratings
    from engine.inference.query import parse_filters

    return {
        "ratings": read_ratings(ratings, model.bundle.schema) if ratings else [],
        "events": read_events(events, model.bundle.schema) if events else [],
        "filter": parse_filters(filters or []),
        "weights": parse_named_numbers("--weight", weights),
        "min": parse_named_numbers("--min", minimums),
        "boost": parse_named_numbers("--boost", boosts, "ID=FACTOR"),
        "max_per": parse_named_numbers("--max-per", max_per, "COLUMN=N"),
    }


def find_similar(
    bundle: VersionPath,
    item: Annotated[Text, Option(metavar="ID", help="Find items like this one.")] = None,
    user: Annotated[Text, Option(metavar="ID", help="Find users like this one.")] = None,
    k: Annotated[int, Option("-k", help="The number of results.")] = 10,
    filters: Filters = None,
    out: OutFile = None,
) -> None:
    """List the items most like an item, or the users most like a user."""
    from deployments.cli.display import write_results
    from engine.inference.formatting import to_table
    from engine.inference.query import SimilarQuery, parse_filters, parse_request
    from engine.inference.recommender import Recommender

    query = parse_request(
        SimilarQuery, {"item": item, "user": user, "k": k, "filter": parse_filters(filters or [])}
    )
    model = Recommender.load(bundle)
    write_results([to_table(model.compute_similar_columns(query))], out, model.bundle)


def show_drivers(
    bundle: VersionPath,
    user: Annotated[Text, Option(metavar="ID", help="Show this user's criterion weights.")] = None,
    item: Annotated[Text, Option(metavar="ID", help="Show this item's gaps to its peers.")] = None,
    peers: Annotated[
        Text, Option(metavar="COLUMN", help="Its peers have the same value in this column.")
    ] = None,
    out: OutFile = None,
) -> None:
    """Show each criterion's weight in the overall rating, or what an item would gain from each."""
    from deployments.cli.display import write_results
    from engine.inference.drivers import CAUSALITY_NOTE, compute_drivers
    from engine.inference.formatting import to_table
    from engine.inference.query import DriversQuery, parse_request
    from engine.inference.recommender import Recommender

    query, model = (
        parse_request(DriversQuery, {"user": user, "item": item, "peers": peers}),
        Recommender.load(bundle),
    )
    write_results([to_table(compute_drivers(model.bundle, query, model.filters))], out, model.bundle)
    log.info(CAUSALITY_NOTE)
