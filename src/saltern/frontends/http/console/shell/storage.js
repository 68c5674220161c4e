// A browser that blocks site data throws on any use of storage. Then values last for the page.

function store(name) {
  const memory = new Map();
  const attempt = (work) => {
    try {
      return work(window[name]);
    } catch {
      return null;
    }
  };
  // Servers behind one proxy share an origin, and must not be sent each other's keys.
  const scoped = (key) => `saltern:${location.pathname}:${key}`;
  return {
    get: (key) => memory.get(key) ?? attempt((area) => JSON.parse(area.getItem(scoped(key)))),
    set(key, value) {
      memory.set(key, value);
      attempt((area) =>
        value === null
          ? area.removeItem(scoped(key))
          : area.setItem(scoped(key), JSON.stringify(value)),
      );
    },
  };
}

export const forTab = store("sessionStorage");
export const forBrowser = store("localStorage");
