# Conversations with several earlier turns.
- messages:
  - role: user
    content: I have a north-facing balcony, about two metres by four, on the fifth floor. It is windy. Can I grow
      food there?
  - role: assistant
    content: Yes, if you choose leaves over fruit. Lettuce, spinach, chard, parsley and mint all manage on three
      or four hours of light. Tomatoes and peppers will not ripen. Wind is the bigger problem, because it dries
      pots quickly and snaps tall stems, so use wide, heavy containers and tie a mesh screen to the railing.
  - role: user
    content: I travel for work, sometimes for ten days in a row. Does that rule it out?
  - role: assistant
    content: Not at all. Use self-watering troughs with a reservoir of at least ten litres, cover the soil with
      bark, and push the pots together against the wall before you leave. In midsummer, add a drip line on a battery
      timer, fed from a raised water can.
  - role: user
    content: My budget is about a hundred euros, and I would like to start in March.
  - role: assistant
    content: That is enough for three troughs, compost, a screen and seeds. Leave the timer until June. In March,
      sow spinach and parsley outside under fleece, and start lettuce on a windowsill.
  - role: user
    content: Put all of that into a month-by-month plan for me.
- messages:
  - role: user
    content: Our orders page takes eight seconds to load. It was fine last year. We use PostgreSQL and the table
      has grown to forty million rows.
  - role: assistant
    content: Start with EXPLAIN ANALYZE on the page's query. The usual causes at that size are a sequential scan
      where an index is missing, a sort that spills to disk, or a large OFFSET. Which columns do you filter and
      sort on?
  - role: user
    content: We filter on customer_id and status, sort by created_at descending, and page with OFFSET. There is
      an index on customer_id only.
  - role: assistant
    content: Then the database fetches every order of the customer, sorts them all and throws most away. An index
      on customer_id, status and created_at lets it read the rows in order and stop early. Replace OFFSET by asking
      for rows older than the last one shown.
  - role: user
    content: We cannot lock the table, since orders come in all day, and we have one read replica.
  - role: assistant
    content: Build the index concurrently, which takes longer but blocks no writes. Watch the replica's lag while
      it runs, and check afterwards that the index is valid, since a failed build leaves a broken one behind.
  - role: user
    content: Write the migration steps for my team, with the SQL.
- messages:
  - role: user
    content: I am forty-five and have not run since school. A friend signed me up for a ten-kilometre race in four
      months. Is that foolish?
  - role: assistant
    content: Four months is enough for most healthy people, as long as the aim is to finish. See a doctor first
      if you have heart trouble or joint pain. Begin with three outings a week, mixing one minute of jogging with
      two of walking.
  - role: user
    content: My left knee aches when I go down stairs, and I can only train early in the morning, for about forty
      minutes.
  - role: assistant
    content: Have the knee looked at, and keep to flat, soft ground for now. Add two short strength sessions with
      squats, bridges and calf raises. Forty minutes is plenty on weekdays, but you will need one longer run at
      the weekend by the third month.
  - role: user
    content: What about food? I usually have only coffee before noon.
  - role: assistant
    content: For easy runs under an hour, that is fine. Before the long run, eat a banana or a slice of toast, and
      afterwards have a proper breakfast with some protein. Try nothing new on the day of the race.
  - role: user
    content: Summarise what I should do in each of the four months.
- messages:
  - role: user
    content: I run a small bakery and we throw away about a fifth of our bread every day. I do not know where to
      begin.
  - role: assistant
    content: Begin by counting. For three weeks, write down what you bake and what is left, by product and by weekday,
      and note the weather and the time at which anything sells out. Waste is usually concentrated in a few products
      on a few days.
  - role: user
    content: I did that last spring. Rye and seeded loaves are the worst, mostly on Mondays and Tuesdays. Baguettes
      sell out by two o'clock.
  - role: assistant
    content: Then cut rye and seeded loaves by a third on those days, and sell them in halves. Hold some baguette
      dough in the cold room and bake a second batch at noon, so that the shelves do not look empty in the afternoon.
  - role: user
    content: There will still be leftovers, and I do not want customers to wait for a discount.
  - role: assistant
    content: 'Turn them into something else instead: croutons, bread pudding or toasted sandwiches for the next
      day''s lunch. Give the remainder to a food bank that collects after closing.'
  - role: user
    content: Draft a note that explains these changes to my staff.
