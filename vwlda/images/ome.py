"""OME-XML, the metadata of an OME-TIFF. It can describe several images, whose planes can lie in several files."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element


def parse_ome_xml(text: str | None) -> Element | None:
    """Return the root element, or None if `text` is absent or invalid."""
    try:
        return ElementTree.fromstring(text) if text else None
    except ElementTree.ParseError:
        return None


def remove_external_planes(root: Element) -> str | None:
    """Modify `root` to describe only the planes in its own file, and return it as text, or None if it names no file.

    Each file of a multi-file set is read separately, so that no plane is read twice.
    """
    uuids = {element.text for element in root.iterfind(".//{*}TiffData/{*}UUID")}
    if not uuids or not (file_uuid := min(uuids, key=str) if len(uuids) == 1 else root.get("UUID")):
        return None
    for pixels in root.iterfind("{*}Image/{*}Pixels"):
        for planes in pixels.findall("{*}TiffData"):
            if (uuid := planes.find("{*}UUID")) is not None:
                planes.remove(uuid)
                if uuid.text != file_uuid:
                    pixels.remove(planes)
    return ElementTree.tostring(root, encoding="unicode")


def list_series_pixels(root: Element | None, series_names: list[str]) -> list[Element | None]:
    """Return the `Pixels` element of each of tifffile's series, which omit the images that it cannot read."""
    images = [] if root is None else root.findall("{*}Image")
    images = [image for image in images if image.find("{*}Pixels/{*}TiffData") is not None] or images
    if len(images) == len(series_names) or not images:
        return [image.find("{*}Pixels") for image in images] or [None] * len(series_names)
    images_by_name = {image.get("Name"): image for image in reversed(images)}
    return [images_by_name.get(name, images[0]).find("{*}Pixels") for name in series_names]
