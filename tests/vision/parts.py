"""Messages with media, as OpenAI's chat completions take them."""

from tests.media import samples


def png(picture):
    return samples.data_url(samples.encoded(picture))


def image(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def video(url):
    return {"type": "video_url", "video_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def colour(name, size=(96, 64)):
    return image(png(samples.solid(name, size)))
