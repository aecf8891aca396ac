"""Profiles as files: those that ship with hetsched, and those that `calibrate` writes."""

import functools
import hashlib
import json
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from hetsched.errors import FormatError, UsageError
from hetsched.predict.profiles import GpuProfile, Profile
from hetsched.textfile import read_text

FORMAT = "hetsched-profile"
VERSION = 1
ORIGINS = ("assumed", "published", "fitted", "measured")
_MAX_BYTES = 1 << 20
_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "models" if (_PACKAGE / "models").is_dir() else _PACKAGE.parent / "models"
"""Inside the package once it is installed, and beside it in a checkout."""


def read_profile(path: Path) -> Profile:
    """A figure that the file leaves out comes from its architecture."""
    fields = _fields(path)
    try:
        profile: Profile = msgspec.convert(fields, Profile)
    except msgspec.ValidationError as error:
        raise FormatError(f"{path} is not a whole profile: {error}.") from None
    return profile


def _fields(path: Path) -> dict[str, Any]:
    try:
        data = tomllib.loads(read_text(path, _MAX_BYTES))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FormatError(f"{path} is not TOML: {error}.") from None
    if data.pop("format", None) != FORMAT:
        raise FormatError(f'{path} is not a profile: it lacks format = "{FORMAT}".')
    if (version := data.pop("version", None)) not in range(1, VERSION + 1):
        raise FormatError(
            f"{path} has format version {version!r}, and this hetsched reads up to {VERSION}. "
            "Upgrade hetsched."
        )
    fields: dict[str, Any] = {"origins": {}}
    if "architecture" in data:
        known = {file.stem: file for file in (FOLDER / "architectures").glob("*.toml")}
        if (architecture := str(data["architecture"]).strip().lower()) not in known:
            raise FormatError(
                f"{path}: the architecture must be one of {', '.join(sorted(known))}."
            )
        fields, data["architecture"] = _fields(known[architecture]), architecture
    for origin in ORIGINS:
        if not isinstance(figures := data.pop(origin, {}), dict):
            raise FormatError(f"{path}: {origin} must be a table, as in [{origin}].")
        origins = fields["origins"] | dict.fromkeys(figures, origin)
        fields |= figures | {"origins": origins}
    if isinstance(kind := data.get("kind"), str):
        data["kind"] = kind.strip().lower()
    return fields | data


def profile_text(profile: Profile) -> str:
    """Whole, so that it means the same whatever a later version's architectures say."""
    fields = msgspec.to_builtins(profile)
    lines = [f'format = "{FORMAT}"', f"version = {VERSION}"]
    lines += [f"{key} = {json.dumps(fields[key], ensure_ascii=False)}" for key in ("kind", "name")]
    for origin in reversed(ORIGINS):
        if keys := [key for key in fields if profile.origins.get(key) == origin]:
            figures = {
                k: float(f"{v:.4g}") if isinstance(v := fields[k], float) else v for k in keys
            }
            lines += ["", f"[{origin}]", *(f"{key} = {value}" for key, value in figures.items())]
    return "\n".join(lines) + "\n"


def revised(profile: Profile, origin: str, **figures: Any) -> Any:
    origins = profile.origins | dict.fromkeys(figures.keys() - {"name"}, origin)
    return msgspec.structs.replace(profile, origins=origins, **figures)


def stamp(profile: Profile) -> str:
    """Changes when any figure does."""
    return hashlib.sha256(msgspec.json.encode(profile)).hexdigest()[:16]


def shipped_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


@functools.cache
def shipped(name: str) -> Profile:
    if name not in shipped_names():
        raise UsageError(f"No profile is named {name!r}. There are: {', '.join(shipped_names())}.")
    return read_profile(FOLDER / f"{name}.toml")


def matching(device_name: str) -> GpuProfile | None:
    """The shipped profile of the GPU that OpenCL calls by this name."""
    words = " ".join(re.findall(r"[a-z0-9]+", device_name.lower()))
    found = [
        (len(pattern), profile)
        for profile in map(shipped, shipped_names())
        if isinstance(profile, GpuProfile)
        for pattern in profile.matches
        if re.search(rf"\b{pattern}\b(?! (ti|super|laptop|pcie|nvl|black)\b)", words)
    ]
    return max(found, key=lambda entry: entry[0])[1] if found else None
