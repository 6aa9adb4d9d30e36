"""The settings of `serve`: retention, prices, access and OTLP export."""

from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, FilePath, SecretStr


class DashboardSettings(BaseModel):
    history_file: Path | None = None
    keep_windows_days: float = Field(7, ge=0.1, le=3650)
    keep_hours_days: float = Field(730, ge=1, le=36_500)
    gpu_hour_prices: dict[str, Annotated[float, Field(ge=0, lt=1e9)]] = {}
    currency: str = Field("USD", max_length=16)
    retired_clusters: list[str] = []
    token: SecretStr | None = None
    token_file: FilePath | None = None
    write_token: SecretStr | None = None
    write_token_file: FilePath | None = None
    url: str | None = Field(None, repr=False)  # where others reach `serve`
    otlp_url: SecretStr | None = None
    otlp_headers: dict[str, SecretStr] = {}
    otlp_interval_s: float = Field(60, ge=1, le=3600)

    def price_of(self, model: str | None) -> float | None:
        """The price of a GPU-hour, from the first pattern that matches the model."""
        return next((price for name, price in self.gpu_hour_prices.items() if fnmatchcase(model or "", name)), None)
