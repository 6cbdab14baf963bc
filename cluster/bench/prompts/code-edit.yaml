# Small changes, where the answer mostly repeats the prompt.
- |
  Rename `total` to `amount`. Reply with the whole code and nothing else.

  ```python
  def invoice_total(lines, tax_rate):
      total = 0
      for line in lines:
          if line.quantity <= 0:
              raise ValueError(f"bad quantity for {line.sku}")
          total += line.quantity * line.unit_price
      if total > 500:
          total -= total * 0.05
      return round(total * (1 + tax_rate), 2)
  ```
- |
  Change the default of `attempts` to 5. Reply with the whole code and nothing else.

  ```python
  def fetch_with_retry(client, url, attempts=3, pause=0.5):
      for attempt in range(attempts):
          reply = client.get(url, timeout=10)
          if reply.status_code < 500:
              return reply
          log.warning("attempt %d on %s failed", attempt, url)
          time.sleep(pause * 2 ** attempt)
      raise ConnectionError(url)
  ```
- |
  Rename the class to `Shelf`. Reply with the whole code and nothing else.

  ```python
  class Inventory:
      def __init__(self):
          self.counts = {}

      def restock(self, sku, units):
          self.counts[sku] = self.counts.get(sku, 0) + units

      def running_low(self, floor=4):
          return sorted(s for s, n in self.counts.items() if n < floor)
  ```
- |
  Use `;` as the comment marker, not `#`. Reply with the whole code and nothing else.

  ```python
  def parse_settings(text):
      settings = {}
      for number, raw in enumerate(text.splitlines(), 1):
          line = raw.split("#")[0].strip()
          if not line:
              continue
          key, _, value = line.partition("=")
          settings[key.strip().lower()] = (value.strip(), number)
      return settings
  ```
- |
  Rename `window` to `span`. Reply with the whole code and nothing else.

  ```python
  def rolling_peak(readings, window):
      peaks = []
      for start in range(len(readings) - window + 1):
          part = readings[start:start + window]
          valid = [r for r in part if r is not None]
          peaks.append(max(valid) if valid else float("nan"))
      return peaks
  ```
- |
  Return 403 where it returns 401. Reply with the whole code and nothing else.

  ```python
  def show_order(request, order_id):
      user = sessions.lookup(request.cookies.get("sid"))
      if user is None:
          return Reply(401, "sign in first")
      order = orders.find(order_id)
      if order is None or order.owner != user.id:
          return Reply(404, "no such order")
      return Reply(200, order.as_json())
  ```
- |
  Rename `seats` to `places`. Reply with the whole code and nothing else.

  ```python
  def assign_tables(parties, tables):
      plan = {}
      for party in sorted(parties, key=lambda p: -p.size):
          for table in tables:
              if table.seats >= party.size and table.name not in plan:
                  plan[table.name] = party.host
                  break
      return plan
  ```
- |
  Change the limit from 30 days to 90. Reply with the whole code and nothing else.

  ```python
  def prune_backups(folder, today):
      removed = []
      for path in sorted(folder.glob("backup-*.tar.gz")):
          stamp = date.fromisoformat(path.name[7:17])
          if (today - stamp).days > 30 and stamp.day != 1:
              path.unlink()
              removed.append(path.name)
      return removed
  ```
