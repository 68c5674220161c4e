// A copy of the prefix cache, built from its events alone.

export const COLOURS = 8;

/** An event does not fit what came before it, so only a new snapshot can mend the copy. */
export class OutOfStep extends Error {}

/**
 * Hashes have 64 bits, more than a number holds, so they become strings before JSON is parsed.
 * A salt cannot pose as one of these keys, since its own quotes come escaped.
 */
export function parseEvent(json) {
  const exact = json
    .replace(/"(block_hash|parent_hash)":(\d+)/g, '"$1":"$2"')
    .replace(/"block_hashes":\[[\d,]*\]/, (list) => list.replace(/\d+/g, '"$&"'));
  return JSON.parse(exact);
}

/** The blocks of one tenant and salt, either of which may be null. */
class Namespace {
  levels = [new Set(), new Set()]; // memory and disk, each oldest first

  constructor(key, tenant, salt, colour) {
    Object.assign(this, { key, tenant, salt, colour });
  }

  get size() {
    return this.levels[0].size + this.levels[1].size;
  }
}

export class Mirror {
  /** The blocks that each level can hold. */
  capacities = [];
  blocks = new Map(); // by hash
  namespaces = new Map(); // by key, oldest first
  /** The id to resume from. It is null until a snapshot is complete. */
  cursor = null;
  #wearers = Array(COLOURS).fill(0);
  #earlier = new Map(); // the namespaces before a snapshot, which keep their colours through it

  /** `id` is that of the server-sent event. In a snapshot only the last has one. */
  apply(event, id) {
    const { data } = event;
    const [before, expected] = [this.cursor, `${event.epoch}-${event.event_id - 1}`];
    this.cursor = null;
    if (data.type === "created") this.#create(data.num_blocks_per_cache_level);
    else if (before !== null && before !== expected) throw new OutOfStep();
    else if (data.type === "stored") this.#store(data.parent_hash, data.blocks);
    else if (data.type === "removed") data.block_hashes.forEach((hash) => this.#remove(hash));
    else if (data.type === "updated") this.#move(data.block_hash, data.cache_level.new_value);
    if (id) {
      this.cursor = id;
      this.#earlier.clear();
    }
  }

  #create(capacities) {
    this.capacities = capacities;
    this.#earlier = this.namespaces;
    this.namespaces = new Map();
    this.blocks = new Map();
    this.#wearers.fill(0);
  }

  #store(parentHash, blocks) {
    let parent = parentHash === null ? null : this.#find(parentHash);
    const namespace = this.#namespace(blocks[0].tenant, blocks[0].cache_salt);
    for (const each of blocks) {
      if (this.blocks.has(each.block_hash)) throw new OutOfStep();
      const block = {
        hash: each.block_hash,
        namespace,
        parent,
        depth: parent ? parent.depth + 1 : 0,
        children: 0,
        level: each.cache_level,
        tokens: each.tokens.map((token) => token.token_id),
        adapter: each.lora_name ?? null,
        media: each.mm_keys ?? null,
      };
      if (parent) parent.children += 1;
      this.blocks.set(block.hash, block);
      namespace.levels[block.level].add(block);
      parent = block;
    }
  }

  #remove(hash) {
    const block = this.#find(hash);
    const { namespace, parent } = block;
    if (parent) parent.children -= 1;
    this.blocks.delete(hash);
    namespace.levels[block.level].delete(block);
    if (namespace.size === 0) {
      this.namespaces.delete(namespace.key);
      this.#wearers[namespace.colour] -= 1;
    }
  }

  #move(hash, level) {
    const block = this.#find(hash);
    block.namespace.levels[block.level].delete(block);
    block.namespace.levels[level].add(block);
    block.level = level;
  }

  #find(hash) {
    const block = this.blocks.get(hash);
    if (!block) throw new OutOfStep();
    return block;
  }

  #namespace(tenant, salt) {
    const key = JSON.stringify([tenant, salt]);
    if (!this.namespaces.has(key)) {
      const rarest = this.#wearers.indexOf(Math.min(...this.#wearers));
      const colour = this.#earlier.get(key)?.colour ?? rarest;
      this.#wearers[colour] += 1;
      this.namespaces.set(key, new Namespace(key, tenant, salt, colour));
    }
    return this.namespaces.get(key);
  }
}
