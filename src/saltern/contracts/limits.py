"""The limits on a request. All but the last are checked before any work starts."""

MAX_HEAD_BYTES = 64 * 1024  # HTTP's request line and headers, or gRPC's metadata
MAX_BODY_BYTES = 64 * 1024 * 1024
MAX_JSON_DEPTH = 128
MAX_CHOICES = 128
MAX_PROMPTS = 2048
MAX_STOP_STRINGS = 64
MAX_STOP_BYTES = 1024
MAX_TOP_LOGPROBS = 20
MAX_GRAMMAR_BYTES = 1024 * 1024  # a schema, a regex, a grammar, or all the choices
MAX_TOOLS = 512  # which may have MAX_GRAMMAR_BYTES in all
MAX_TOOL_NAME_CHARACTERS = 128
MAX_GBNF_BYTES = 64 * 1024
MAX_LARK_CHARACTERS = 8 * 1024 * 1024  # of what the engine compiles, such as all the tools together
MAX_TOKENIZED = 1 << 20  # of a text that is only counted, or will be cut to fit
REPETITION_WINDOW = 1024  # the latest output tokens, among which repeats are counted
MAX_SALT_CHARACTERS = 1024
MAX_MEDIA_PARTS = 256  # the images and videos of one request
MAX_FETCHED_BYTES = 256 * 1024 * 1024  # of those files together
MAX_TILE_BYTES = 192 * 1024 * 1024  # of what they are cut into, which must fit a frame
MAX_UUID_BYTES = 1024  # of UTF-8, so that a block's file on disk has room for it
MAX_ROUTED_TILE_BYTES = MAX_BODY_BYTES - 1024 * 1024  # or, from a router, one gRPC message
MAX_TENANT_CHARACTERS = 64
MAX_TENANTS = 4096
MAX_IMAGE_PIXELS = 64_000_000  # also of a video's frame
MAX_IMAGE_SIDE = 65_535
MAX_VIDEO_FRAMES = 256  # that are sampled
MAX_VIDEO_PIXELS = 10**11  # of the frames that must be decoded to reach those
MAX_AUDIO_S = 2 * 3600
MAX_MEDIA_BYTES = MAX_BODY_BYTES  # of a file that is fetched
MAX_FETCH_S = 30  # for one file, with its redirects
MIN_PRIORITY, MAX_PRIORITY = -(2**63), 2**63 - 1

MAX_OPEN_TILE_BYTES = 1024 * 1024 * 1024  # of all open requests, where memory allows

MAX_UNREAD_BYTES = 16 * 1024 * 1024
