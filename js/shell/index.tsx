import { KernelSource, type Model } from "./kernel";
import { mount } from "./mount";

export default {
  async render({ model, el }: { model: Model; el: HTMLElement }) {
    const source = new KernelSource(model);
    const unmount = await mount(el, source);
    return () => {
      unmount();
      source.dispose();
    };
  },
};
