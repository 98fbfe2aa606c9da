"""The networks that grade a bag of tiles. To add one, subclass `Network` and name it here."""

from histograph.grading.models import baselines
from histograph.grading.models.graph_transformer import GraphTransformer
from histograph.grading.models.network import Network
from histograph.options import ModelName

NETWORKS: dict[ModelName, type[Network]] = {
    "graph-transformer": GraphTransformer,
    "chebnet": baselines.ChebNet,
    "gat": baselines.GraphAttention,
    "vit": baselines.TileClassifier,
    "abmil": baselines.AttentionPooling,
    "mean": baselines.MeanPooling,
}
