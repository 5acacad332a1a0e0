/** A key or a template. Too long for its place, it loses its start: keys differ at their ends. */
export function Key({ text }: { text: string }) {
  return (
    <span class="editor-key mono" title={text}>
      <bdi>{text.split(/(#)/).map((part, index) => (index % 2 ? <i key={index}>{part}</i> : part))}</bdi>
    </span>
  );
}
